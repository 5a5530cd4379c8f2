"""Loading batches ahead of time, in DataLoader's worker processes."""

import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Calls(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


def map_ahead(function: Callable[[Any], Any], arguments: Iterable[Any], workers: int) -> Iterator[Any]:
    """`map`, in that many processes. A scheduler signals them all, so they leave it to their parent to stop them:
    it may need a few more batches before it can save."""
    if not workers:
        yield from map(function, arguments)
        return
    loader = DataLoader(
        _Calls(function),
        batch_size=None,
        sampler=arguments,
        num_workers=workers,
        worker_init_fn=_outlast_signals,
        multiprocessing_context="fork",  # the function is a closure
        generator=torch.Generator(),  # so as not to draw from the global one
    )
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a worker inherits this until it is ready
    try:
        batches: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield from batches
    finally:
        batches._shutdown_workers()  # a traceback can keep them alive until exit, which waits for SIGTERM to end them


def _outlast_signals(_: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
