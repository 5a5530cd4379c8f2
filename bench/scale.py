"""Memory and time of `pdavi-fast train` on memory-mapped rows, and on a tenth as many.

    python bench/scale.py [--rows 1000000] [--width 256] [--classes 345] [--steps N] [--folder DIR]

The data is synthetic: Gaussian classes, of which a shifted target holds the first third. It takes 2.3 GB of disk.
Linux only, since memory is read from /proc.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

CHUNK = 10_000


def write_domain(path: Path, rows: int, centres: np.ndarray, seed: int) -> None:
    """Written in pieces, so that this process stays small: a child's peak memory starts from its parent's."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(len(centres), size=rows)
    np.save(path.with_suffix(".labels.npy"), labels)
    with path.open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, centres.shape[1])}
        np.lib.format.write_array_header_1_0(stream, header)
        for part in np.split(labels, range(CHUNK, rows, CHUNK)):
            noise = generator.standard_normal((len(part), centres.shape[1]), dtype=np.float32)
            stream.write((centres[part] + 2 * noise).tobytes())


def train(folder: Path, steps: int | None) -> dict[str, float]:
    files = [folder / "source.npy", folder / "target.npy"]
    command = [sys.executable, "-m", "pdavi_fast", "train", *files, "--out", folder / "run"]
    started, allocated_kb = time.perf_counter(), 0
    child = subprocess.Popen(command + (["--steps", str(steps)] if steps else []), stdout=subprocess.DEVNULL)
    while found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{child.pid}/status").read_text()):  # until it exits
        allocated_kb = max(allocated_kb, int(found[1]))
        time.sleep(0.01)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("training failed")
    metrics = json.loads((folder / "run" / "metrics.json").read_text())
    data_bytes = sum(file.stat().st_size for file in files)  # every page is read, and so counts as resident
    return {
        "peak memory beyond mapped files, MB": 1024 * allocated_kb / 1e6,
        "the same, counting the libraries' mapped code, MB": (1024 * usage.ru_maxrss - data_bytes) / 1e6,
        "whole command, s": time.perf_counter() - started,
        "whole command, CPU s": usage.ru_utime + usage.ru_stime,
        "steps": metrics["steps"],
        "accuracy, %": metrics["target_accuracy"],
        "source-only accuracy, %": metrics["source_only_accuracy"],
    }


def passes(folder: Path) -> dict[str, float]:
    """CPU seconds of each kind of work that visits every row."""
    import torch

    from pdavi_fast import PartialAdapter
    from pdavi_fast.method import AdaptationModel
    from pdavi_fast.ranks import Ranks
    from pdavi_fast.runs.checkpoints import Checkpoints
    from pdavi_fast.train.feeds import FeatureFeed
    from pdavi_fast.train.training import Training

    def seconds(work: Callable[[], object]) -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    adapter = PartialAdapter.load(folder / "run", device="cpu")
    model = AdaptationModel(adapter.sizes_, adapter.settings_)
    source, target = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("source", "target"))
    labels = torch.from_numpy(np.load(folder / "source.labels.npy"))
    feed = FeatureFeed(model, source=source, labels=labels, target=target, ranks=Ranks(torch.device("cpu")), seed=0)
    Checkpoints(folder / "run" / "checkpoints", seconds=0).restore(Training(feed))
    feed.start()
    step = model.refresh_steps[-1]
    return {
        "a refresh of the pseudo-labels, CPU s": seconds(lambda: model.before_step(step, feed.streams(step))),
        "predicting the target, CPU s": seconds(lambda: adapter.predict(target)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each domain")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--classes", type=int, default=345)
    parser.add_argument("--steps", type=int, help="default: as train chooses")
    parser.add_argument("--folder", help="where the data is kept while this runs")
    options = parser.parse_args()
    centres, shift = np.random.default_rng(0).standard_normal((2, options.classes, options.width), dtype=np.float32)
    present = options.classes // 3
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        folders = {rows: Path(scratch, str(rows)) for rows in (options.rows // 10, options.rows)}
        trained = []
        for rows, folder in folders.items():
            folder.mkdir()
            write_domain(folder / "source.npy", rows, centres, seed=1)
            write_domain(folder / "target.npy", rows, (centres + shift)[:present], seed=2)
            trained.append(train(folder, options.steps))
        tenth, whole = (figures | passes(folder) for figures, folder in zip(trained, folders.values(), strict=True))
    print("| | {:,} rows a side | {:,} rows a side | ratio |\n|---|--:|--:|--:|".format(*folders))
    for name in whole:
        print(f"| {name} | {tenth[name]:,.2f} | {whole[name]:,.2f} | {whole[name] / tenth[name]:.1f} |")


if __name__ == "__main__":
    main()
