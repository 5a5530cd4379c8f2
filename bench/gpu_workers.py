"""A process that runs calls under a time limit. Only killing its process stops a kernel that hangs."""

import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from bench import gpu_measure

START_SECONDS, HEALTH_SECONDS = 120, 5
OUT_OF_MEMORY = "out of memory"


class NoResultError(Exception):
    """Says why, in a few words."""


class Worker:
    def __init__(self, log: Path) -> None:
        self.log = log
        self.warmed: set = set()  # what the present process has compiled
        self._pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Any], *arguments: Any, limit: float) -> Any:
        if self._pool is None:
            # In a session of its own, so that its compilers end with it.
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.setsid)
            self._session = self._pool.submit(_start, self.log).result(START_SECONDS)
        try:
            return self._pool.submit(function, *arguments).result(limit)
        except TimeoutError:
            self.stop()
            raise NoResultError(f"killed after {limit:.0f} s") from None
        except torch.OutOfMemoryError:
            raise NoResultError(OUT_OF_MEMORY) from None
        except Exception as error:
            with self.log.open("a") as file:
                traceback.print_exception(error, file=file)
            self._stop_if_broken()
            raise NoResultError(f"failed: {type(error).__name__}") from error

    def _stop_if_broken(self) -> None:
        try:
            self._pool.submit(gpu_measure.synchronize).result(HEALTH_SECONDS)
        except Exception:
            self.stop()

    def stop(self) -> None:
        if self._pool is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._session, signal.SIGKILL)
            self._pool.shutdown()
        self._pool = None
        self.warmed.clear()


def _start(log: Path) -> int:
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    gpu_measure.synchronize()
    return os.getpid()
