"""`pdavi-fast train`."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from pdavi_fast.cli.summary import summary
from pdavi_fast.ranks import Ranks, pick_device, torchrun_group
from pdavi_fast.runs.folder import open_run
from pdavi_fast.runs.run import run


def main(
    out: Path,
    resume: bool = False,
    overwrite: bool = False,
    like: Path | None = None,
    checkpoint_every: float = 30.0,
    tensorboard: bool = False,
    device: str | None = None,
    **options: Any,
) -> None:
    started = time.monotonic()
    chosen = pick_device(device)
    if chosen.type == "cuda":  # so that --resume and --like give the same bits there too
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    with (
        torchrun_group(chosen) as distributed,
        open_run(out, Ranks.of(chosen, distributed), checkpoint_every, resume, overwrite) as folder,
    ):
        outcome = run(folder.recipe(options, like), folder, tensorboard)
    if outcome:
        print(*summary(outcome, out, time.monotonic() - started), sep="\n")
