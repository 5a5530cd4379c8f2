"""The commands that `make gpu-check` runs: the build, the tests, compute-sanitizer and the timed fits."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[1]
OUT = ROOT / "build/gpu-check"
PASSED = "passed"
FITS = "fit-timings"  # the one step that needs the machine to itself

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SMALL_CASES = (
    "(test_dtypes and (float32 or bfloat16)) or test_any_strides or peak_may_move or in_pieces or joint_kernel"
)
SANITIZED = [("cuda", "memcheck"), ("triton", "memcheck"), ("cuda", "racecheck"), ("cuda", "synccheck")]
# Triton compiles a kernel for each dtype and layout that a test brings, so its tests run side by side.
TRITON_SHARDS = 8


def run(name: str, command: list, deadline: float) -> str:
    """Runs one step into its log, and says how it went."""
    if not shutil.which(command[0]):
        return f"not run: no {command[0]}"
    environment = dict(os.environ)
    if command[0] == "compute-sanitizer":  # which sees a tensor's ends only if it is an allocation of its own
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    if name == FITS:
        environment.pop("OMP_NUM_THREADS", None)
    with (OUT / f"{name}.log").open("w") as log:
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return f"out of time: see {name}.log"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return PASSED if status == 0 else f"failed: see {name}.log"


def build(deadline: float) -> str:
    definitions = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": ROOT / "pdavi_fast",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in definitions.items()]
    outcome = run("configure", ["cmake", "-S", "csrc/cuda", "-B", OUT / "cmake", *options], deadline)
    if outcome != PASSED:
        return outcome
    return run("build", ["cmake", "--build", OUT / "cmake", "--parallel", str(os.cpu_count())], deadline)


def commands(on_gpu: bool) -> dict[str, list]:
    """Each step's command, most valuable first."""
    selections = {"triton": "triton", "cuda": "cuda and not cuda-host" if on_gpu else "cuda-host"}
    suite = ["tests/ops", "tests/modules", "tests/gpu", "--ignore=tests/gpu/test_compilation.py"]
    if not importlib.util.find_spec("hypothesis"):
        suite.append("--ignore=tests/ops/test_properties.py")
    # A back end that is missing would only skip its tests, so it is asked for first.
    load = "from pdavi_fast.backends import use_backend\nwith use_backend({!r}): pass"
    steps = {f"load-{backend}": [sys.executable, "-c", load.format(backend)] for backend in selections if on_gpu}
    steps["cuda-tests"] = [*PYTEST, *suite, "-k", selections["cuda"]]
    for shard in range(1, TRITON_SHARDS + 1):
        steps[f"triton-tests-{shard}"] = [*PYTEST, *suite, "-k", "triton", f"--shard={shard}/{TRITON_SHARDS}"]
    steps["training-tests"] = [*PYTEST, "tests/train/test_on_a_gpu.py"]
    for backend, tool in SANITIZED:
        cases = [*suite, "-k", f"{selections[backend]} and ({SMALL_CASES})"]
        steps[f"{backend}-{tool}"] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *PYTEST, *cases]
    steps[FITS] = [sys.executable, "-m", "bench.fit_timings", "--rows", "50000" if on_gpu else "1000"]
    return steps


def fits_table() -> str:
    """As much of it as was printed."""
    return "".join(line for line in (OUT / f"{FITS}.log").read_text().splitlines(True) if line.startswith("|"))
