"""Everything that takes a real GPU, in one offline run of under six minutes: `make gpu-check`.

It builds the CUDA kernels and runs the tests and compute-sanitizer, while other processes warm every contender. Then
it times them one at a time, and last the trainer. After each result it rewrites report.md and results.jsonl in
build/gpu-check.
"""

import argparse
import importlib.metadata
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import gpu_report, gpu_steps
from bench.gpu_cases import CASES, Case
from bench.gpu_contenders import OURS
from bench.gpu_steps import FITS, OUT, PASSED
from bench.gpu_timings import Timings

# Seconds from the start by which each stage ends. One that ends early leaves its time to the next.
BUILT_BY, TESTED_BY, TIMED_BY, FITTED_BY = 90, 200, 310, 345
# Seconds for one contender on one case.
WARM_LIMIT, TIMED_LIMIT = 40, 8
DRY_RUN_TIMEOUT_MULTIPLIER = 10


class Check:
    def __init__(self, cases: list[Case], on_gpu: bool, timeout_multiplier: float) -> None:
        self.start = time.monotonic()
        self.timeout_multiplier = timeout_multiplier * (1 if on_gpu else DRY_RUN_TIMEOUT_MULTIPLIER)
        versions = " and ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))
        self.title = "Rehearsal on a CPU: this says nothing about a GPU"
        if on_gpu:
            self.title = f"GPU check: {torch.cuda.get_device_name()}, {versions}"
        self.environment = {"device": torch.cuda.get_device_name() if on_gpu else "cpu", "versions": versions}
        self.outcomes: dict[str, str] = {}
        self.fits = ""
        self.timings = Timings(
            cases,
            processes=max(min(os.cpu_count() // 2, 8), 1),  # each holds a case's memory on the GPU
            warm_limit=WARM_LIMIT * self.timeout_multiplier,
            timed_limit=TIMED_LIMIT * self.timeout_multiplier,
            log=OUT / "timings.log",
            on_change=self.write,
        )
        self._writing = threading.Lock()

    def by(self, seconds: float) -> float:
        return self.start + seconds * self.timeout_multiplier

    def note(self, step: str, outcome: str) -> None:
        print(f"{time.monotonic() - self.start:4.0f} s  {step}: {outcome}", flush=True)
        self.outcomes[step] = outcome
        self.write()

    def write(self) -> None:
        with self._writing:
            steps = gpu_report.table(["Step", "Outcome"], self.outcomes.items())
            timings = gpu_report.sections(self.timings.rows, self.timings.rates)
            (OUT / "report.md").write_text("\n".join([f"# {self.title}\n", steps, *timings, self.fits]))
            (OUT / "results.jsonl").write_text(gpu_report.format_records(self.timings.rows, self.environment))

    def run(self, steps: dict[str, list]) -> None:
        self.outcomes = dict.fromkeys(["build", *steps, "timings"], "not reached")
        with self.timings, ThreadPoolExecutor(max(os.cpu_count(), 2)) as pool:
            built = pool.submit(lambda: self.note("build", gpu_steps.build(self.by(BUILT_BY))))

            def test(step: str) -> None:
                built.result()
                self.note(step, gpu_steps.run(step, steps[step], self.by(TESTED_BY)))

            tested = pool.map(test, [step for step in steps if step != FITS])
            self.timings.warm(self.by(TESTED_BY - WARM_LIMIT / 2), wait_for_build=built.result)
            list(tested)
            self.timings.time(self.by(TIMED_BY))
        self.note("timings", self.timings_outcome())
        if FITS in steps:
            outcome = gpu_steps.run(FITS, steps[FITS], self.by(FITTED_BY))
            self.fits = f"## Training\n\n{gpu_steps.fits_table()}"
            self.note(FITS, outcome)

    def timings_outcome(self) -> str:
        """A goal that is missed fails nothing, but a result of ours that is wrong or absent does."""
        ours = [(case, row[one]) for case, row in self.timings.rows.items() for one in OURS if one in row]
        faults = sum(gpu_report.is_wrong(case, figures) or "kernel" not in figures for case, figures in ours)
        return f"failed: {faults} of our {len(ours)} results are inaccurate or missing" if faults else PASSED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: try it on the CPU, at toy sizes")
    parser.add_argument("--steps", default="", metavar="REGEX", help="run only the steps that match")
    parser.add_argument("--cases", default="", metavar="REGEX", help="time only the cases whose titles match")
    parser.add_argument("--timeout-multiplier", type=float, default=1, help="scales every time limit")
    arguments = parser.parse_args()
    on_gpu = not arguments.rehearse
    if on_gpu and not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU. To try the steps without one, run python -m bench.gpu_check --rehearse\n")
    OUT.mkdir(parents=True, exist_ok=True)
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], str(toolkit)])
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the processes fill the cores
    os.environ["TRITON_INTERPRET"] = str(int(not on_gpu))
    cases = [case for case in CASES if re.search(arguments.cases, case.title)]
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        cases = list(dict.fromkeys(case.toy() for case in cases))
    steps = {name: step for name, step in gpu_steps.commands(on_gpu).items() if re.search(arguments.steps, name)}
    check = Check(cases, on_gpu, arguments.timeout_multiplier)
    check.run(steps)
    print(f"\n{(OUT / 'report.md').read_text().partition('## Timings')[0]}The timings are in {OUT / 'report.md'}")
    sys.exit(any(outcome != PASSED for outcome in check.outcomes.values()))


if __name__ == "__main__":
    main()
