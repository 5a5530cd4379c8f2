"""The callback that logs a run's metrics for TensorBoard."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import SupportsFloat, SupportsInt

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from pdavi_fast.runs.outcome import Outcome
from pdavi_fast.storage.files import writing
from pdavi_fast.storage.signatures import EVENTS_SUFFIX
from pdavi_fast.train.callbacks import Callback
from pdavi_fast.train.training import Training


class Board(Callback):
    """Writes on the calling thread: `SummaryWriter`'s own would meet a full disk with a traceback."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.6f}{EVENTS_SUFFIX}"

    def on_check(self, training: Training, steps: range) -> None:
        curves = training.loss_curves.items()
        self._log((name, curve[step], step) for name, curve in curves for step in steps if not curve[step].isnan())

    def log_outcome(self, outcome: Outcome) -> None:
        for step, weights, share in zip(*outcome.adapter.history_, strict=True):
            self._log([("confident_share", share, step), ("mean_class_weight", weights.mean(), step)])
        metrics = outcome.metrics()
        self._log((name, metrics[name], outcome.adapter.steps_) for name in metrics if name.endswith("_accuracy"))

    def _log(self, scalars: Iterable[tuple[str, SupportsFloat, SupportsInt]]) -> None:
        events = [] if self.path.exists() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
        for name, value, step in scalars:
            summary = Summary(value=[Summary.Value(tag=name, simple_value=float(value))])
            events.append(Event(wall_time=time.time(), step=int(step), summary=summary))
        self.path.parent.mkdir(exist_ok=True)
        with writing(self.path), self.path.open("ab") as stream:
            for event in events:
                RecordWriter(stream).write(event.SerializeToString())
