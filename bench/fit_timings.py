"""Times two warm fits, on a GPU with and without CUDA graphs, and prints a Markdown table.

    python -m bench.fit_timings [--rows 200000] [--device NAME]

The first is Office-31's amazon to webcam, from the folder in PDAVI_FAST_OFFICE31, or else synthetic rows of its shape.
"""

import argparse
import logging
import os
import time
from pathlib import Path
from unittest import mock

import torch

from bench.adaptation.tasks import Labelled, all_tasks, gaussian_classes
from pdavi_fast import PartialAdapter
from pdavi_fast.ranks import pick_device
from pdavi_fast.train import replay


def office31() -> tuple[str, Labelled, Labelled]:
    if folder := os.environ.get("PDAVI_FAST_OFFICE31"):
        task = next(task for task in all_tasks(Path(folder), {}) if (task.suite, task.name) == ("standard", "A→W"))
        return "Office-31 A→W", *task.load()
    source, (target, truth) = gaussian_classes(rows=2817, classes=31, width=2048)
    return "Synthetic, of Office-31 A→W's shape", source, (target[:295], truth[:295])


def timed(source: Labelled, target: Labelled, device: torch.device, repeats: int) -> str:
    """The best time after one fit that warms up, with the accuracy and the number of replayed steps, as table cells."""
    seconds, replays = [], 0
    real_replay = torch.cuda.CUDAGraph.replay

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal replays
        replays += 1
        real_replay(graph)

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", counted):
        for _ in range(1 + repeats):
            start, replays = time.perf_counter(), 0
            model = PartialAdapter(device=device).fit(*source, target[0])  # it ends by reading results back
            seconds.append(time.perf_counter() - start)
    return f"{min(seconds[1:]):.2f} | {replays:,} of {model.steps_:,} | {model.score(*target):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000, help="a side, of the second fit")
    parser.add_argument("--device", help="default: a GPU if there is one")
    options = parser.parse_args()
    device = pick_device(options.device)
    logging.basicConfig(level=logging.INFO)  # which shows why a step was not captured
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}\n")
    print("| Data | Steps run | Warm fit (s) | Steps replayed | Accuracy |\n|---|---|--:|--:|--:|")
    large = f"{options.rows:,} rows a side, 345 classes", *gaussian_classes(rows=options.rows)
    for (name, source, target), repeats in ((office31(), 3), (large, 1)):
        print(f"| {name} | By default | {timed(source, target, device, repeats)} |", flush=True)
        if device.type == "cuda":
            with mock.patch.object(replay, "can_capture", lambda _: False):
                print(f"| {name} | Eagerly | {timed(source, target, device, repeats)} |", flush=True)


if __name__ == "__main__":
    main()
