"""Times `fit` on the default back end and on plain torch. Run it on a quiet machine.

python -m bench.adaptation.speed [OFFICE31]
"""

import argparse
import logging
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from bench.adaptation.tasks import Labelled, all_tasks, gaussian_classes
from pdavi_fast import PartialAdapter, use_backend


def compare(name: str, source: Labelled, target: Labelled, repeats: int) -> None:
    seconds: dict[str, list[float]] = {"default": [], "torch": []}
    for backend in [*seconds] * repeats:
        with use_backend(backend) if backend == "torch" else nullcontext():
            start = time.perf_counter()
            model = PartialAdapter(device="cpu").fit(*source, target[0])
            seconds[backend].append(time.perf_counter() - start)
    fused, plain = (min(times) for times in seconds.values())
    adapted, source_only = (np.mean(model.predict(target[0], source_only=only) == target[1]) for only in (False, True))
    print(
        f"| {name} | {fused:.2f} | {plain:.2f} | {plain / fused:.2f}x | {adapted:.1%} | {source_only:.1%} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("office31", type=Path, nargs="?", help="folder of the three domains' ResNet-50 features")
    options = parser.parse_args()
    logging.getLogger("pdavi_fast").setLevel(logging.ERROR)
    PartialAdapter(steps=20, device="cpu").fit(
        *(small := gaussian_classes(500, 10, 64))[0], small[1][0]
    )  # lazy imports
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| Data | fit (s) | on `torch` (s) | Ratio | Accuracy | Source only |\n|---|---|---|---|---|---|")
    if options.office31:
        for task in all_tasks(options.office31, {}):
            if task.suite == "standard":
                compare(f"Office-31 {task.name}", *task.load(), repeats=3)
    compare("345 classes, 100,000 rows a side", *gaussian_classes(), repeats=1)


if __name__ == "__main__":
    main()
