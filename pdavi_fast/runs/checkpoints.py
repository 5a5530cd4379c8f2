"""The callback that saves and restores checkpoints, and the signals that ask for one."""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from pdavi_fast.errors import InputError, reading
from pdavi_fast.storage import format_1
from pdavi_fast.storage.formats import read_tensors, write_tensors
from pdavi_fast.storage.outputs import CHECKPOINTS
from pdavi_fast.train.callbacks import Callback
from pdavi_fast.train.training import Training

log = logging.getLogger(__name__)

NAMES = Path(CHECKPOINTS).name
KEPT = 2  # so that one is left if the newest is damaged


class Checkpoints(Callback):
    """Resumes from the latest checkpoint in `folder`, and saves one every `seconds`, on a signal and at the end."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds = folder, seconds
        self._interrupted_at: float | None = None
        self._saved_at = time.monotonic()

    def restore(self, training: Training) -> None:
        files = self._files()
        if files:
            state, version = _read_latest(files)
            with reading(files[-1], "a checkpoint of this run and version"):
                if version == 1:
                    log.warning("%s: is from pdavi_fast 0.1.0, and goes on with today's method and draws", files[-1])
                    state = format_1.upgraded_checkpoint(state, training.state_dict(), list(training.parameters))
                training.load_state_dict(state)
        if int(training.ranks.sum(torch.tensor(training.done))) != training.done * training.ranks.count:
            raise InputError(f"{self.folder}: to resume, every process must see this same folder")

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        """Defers Ctrl-C and SIGTERM to the next check, which saves before it stops. A second one stops at once."""

        def note(*_: object) -> None:
            if self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
            elif time.monotonic() - self._interrupted_at > 1:  # sooner, it is torchrun passing the same signal on
                raise KeyboardInterrupt

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_check(self, training: Training, steps: range) -> None:
        ranks, total = training.ranks, training.model.steps
        wishes = [self._interrupted_at is not None, time.monotonic() - self._saved_at >= self.seconds]
        stop, due = ranks.sum(torch.tensor(wishes, dtype=torch.int64)).tolist()
        if stop or due or training.done == total:
            ranks.on_first(lambda: self._save(training))
            self._saved_at = time.monotonic()
        if stop:
            raise KeyboardInterrupt(f"stopped after step {training.done} of {total}, with a checkpoint saved")

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(NAMES))

    def _save(self, training: Training) -> None:
        write_tensors(self.folder / f"step-{training.done:09d}.safetensors", training.state_dict())
        for stale in [*self._files()[:-KEPT], *self.folder.glob(f".{NAMES}.partial")]:
            stale.unlink()


def _read_latest(files: list[Path]) -> tuple[dict[str, Tensor], int]:
    try:
        return read_tensors(files[-1])
    except InputError as error:
        fallback = files[-2].name if len(files) > 1 else "the first step"
        raise InputError(f"{error}; delete it to resume from {fallback}") from error
