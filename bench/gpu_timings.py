"""Warms every contender on every case in parallel processes, and then times them one at a time."""

import contextlib
import importlib.util
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import gpu_measure
from bench.gpu_cases import Case, Work
from bench.gpu_contenders import EAGER, FLOAT64, GRAPHS, OURS, Contender
from bench.gpu_workers import OUT_OF_MEMORY, NoResultError, Worker

Job = tuple[Case, Contender]


class Timings(contextlib.AbstractContextManager):
    """`rows[case][contender]` fills with figures as the run goes. Deadlines are times of `time.monotonic`."""

    def __init__(
        self,
        cases: Sequence[Case],
        *,
        processes: int,
        warm_limit: float,
        timed_limit: float,
        log: Path,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_change = on_change
        self.warm_limit, self.timed_limit = warm_limit, timed_limit
        log.write_text("")
        self.workers = [Worker(log) for _ in range(processes)]
        self.rows: dict[Case, dict] = {case: {contender: {} for contender in case.contenders} for case in cases}
        self.rates: Work | None = None
        self.jobs = [(case, contender) for case in cases for contender in case.contenders]
        self._cold: set[Job] = set()
        for case, contender in self.jobs:
            if contender.library and not importlib.util.find_spec(contender.library):
                self.rows[case][contender]["problem"] = "not installed"

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.stop()

    def warm(self, deadline: float, wait_for_build: Callable[[], object] = lambda: None) -> None:
        """Starts nothing after the deadline. The peers go first, since they need no build."""
        # Large eager calls compile nothing, and several at once would fill the GPU's memory.
        wanted = [job for job in self.jobs if job[1] != EAGER or GRAPHS in job[0].contenders]
        wanted.sort(key=lambda job: (not job[0].goals, job[1] in OURS))

        def drain(worker: Worker) -> None:
            with contextlib.suppress(IndexError):  # the queue is empty
                while time.monotonic() < deadline:
                    case, contender = job = queue.popleft()
                    figures = self.rows[case][contender]
                    if contender in OURS:
                        wait_for_build()
                    _run(gpu_measure.warm, job, figures, worker=worker, limit=self.warm_limit)
                    if figures.get("problem") == OUT_OF_MEMORY:  # it may fit once it is alone
                        del figures["problem"]
                    elif "problem" not in figures:
                        worker.warmed.add(job)

        for _ in range(2):  # the second turn makes up for what killed processes had warmed
            queue = deque(job for job in wanted if not self._home(job))
            with ThreadPoolExecutor(len(self.workers)) as pool:
                list(pool.map(drain, self.workers))
        self._cold = {job for job in wanted if not self._home(job)}

    def time(self, deadline: float) -> None:
        """The clock goes first, with up to half the time, because the profiler leaves launches slower."""
        halfway = (time.monotonic() + deadline) / 2
        jobs = sorted(self.jobs, key=lambda job: job in self._cold)
        with contextlib.suppress(NoResultError):
            self.rates = self.workers[0].call(gpu_measure.hardware_rates, limit=self.timed_limit)
        for case, contender in jobs:
            self._run_alone(gpu_measure.clock, (case, contender), self.rows[case][contender], halfway)
            self.on_change()
        with ThreadPoolExecutor(len(self.workers)) as pool:
            for worker in self.workers:
                pool.submit(worker.call, gpu_measure.start_profiler, limit=self.timed_limit)
        exact: dict[Case, dict] = {case: {} for case in self.rows}
        for case, contender in jobs:
            figures = self.rows[case][contender]
            if case.exact and not exact[case]:
                self._run_alone(gpu_measure.sample, (case, FLOAT64), exact[case], deadline)
            self._run_alone(gpu_measure.profile, (case, contender), figures, deadline)
            if (sample := figures.pop("sample", None)) and "sample" in exact[case] and contender.same_result:
                value, *gradients = map(_relative_error, sample, exact[case]["sample"])
                figures |= {"value_error": value, "gradient_error": max(gradients, default=0.0)}
            self.on_change()

    def _home(self, job: Job) -> Worker | None:
        return next((worker for worker in self.workers if job in worker.warmed), None)

    def _run_alone(self, measure: Callable[..., dict], job: Job, figures: dict, deadline: float) -> None:
        if (left := deadline - time.monotonic()) > 1:
            _run(measure, job, figures, worker=self._home(job) or self.workers[0], limit=min(self.timed_limit, left))


def _run(measure: Callable[..., dict], job: Job, figures: dict, *, worker: Worker, limit: float) -> None:
    """Adds to `figures` what is measured, or else the problem, after which the job is not tried again."""
    if "problem" in figures:
        return
    try:
        figures |= worker.call(measure, *job, limit=limit)
    except NoResultError as problem:
        figures["problem"] = str(problem)
        print(f"{job[0].title}; {job[1].name}: {problem}", flush=True)


def _relative_error(actual: list[float], expected: list[float]) -> float:
    error = math.dist(actual, expected) / max(math.hypot(*expected), sys.float_info.min)
    return math.inf if math.isnan(error) else error
