"""`pdavi-fast info`. It needs torch alone."""

import platform
from importlib.util import find_spec

import torch

import pdavi_fast
from pdavi_fast.backends import describe, get_backend_name
from pdavi_fast.cli import EXTRAS


def main() -> None:
    print(f"pdavi_fast {pdavi_fast.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"{platform.system()} {platform.machine()}, threads: {torch.get_num_threads()}")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"GPUs: {', '.join(gpus) or 'none'}")
    print("Back ends:")
    for name, state in describe().items():
        print(f"  {name:<8}{state}")
    print(f"In use: {get_backend_name('cpu')} on the CPU" + (f", {get_backend_name('cuda')} on a GPU" if gpus else ""))
    print("Extras:")
    for extra, modules in EXTRAS.items():
        missing = [module for module in modules if find_spec(module) is None]
        print(f"  {extra:<8}{'not installed: lacks ' + ', '.join(missing) if missing else 'installed'}")
