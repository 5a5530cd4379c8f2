"""How far one forward + backward raises the resident set, on Linux.

python -m bench.memory OPERATION CONTENDER [SIZE ...]
"""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.workloads import EVERY_WORKLOAD, contender
from pdavi_fast.timing.workloads import training_step


def peak_megabytes(operation: str, name: str, shape: tuple[int, ...] = ()) -> float:
    """By default at the large shape, in a process whose allocator hands every freed array back."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "bench.memory", operation, name, *map(str, shape)]
    return float(subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout)


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(operation: str, name: str, *sizes: str) -> None:
    workload = EVERY_WORKLOAD[operation]
    inputs = workload.inputs(tuple(map(int, sizes)) or workload.shapes["large"])
    step = training_step(contender(operation, name, inputs), inputs)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kilobytes("VmRSS")
    with ThreadPoolExecutor(1) as thread:  # which has none of the working memory that the kernels keep
        thread.submit(step).result()
    print((_kilobytes("VmHWM") - before) * 1024 / 1e6)


if __name__ == "__main__":
    main(*sys.argv[1:])
