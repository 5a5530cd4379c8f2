"""Sizes and ways of running that take long or need much memory. Run with `-m slow`."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pdavi_fast import cross_entropy_entropy, gaussian_kernel, reference
from tests.support import EXAMPLES, PLAIN, assert_all_within, assert_same_bits, assert_within, evaluate, threads

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or forks")

CPU = torch.device("cpu")
MB = 1e6
PROBE = """
import re, torch
from pathlib import Path
from pdavi_fast import *
from tests.support import EXAMPLES, PLAIN, evaluate

def read_status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def rows(n, d):
    return torch.randn(n, d, requires_grad=True)

small = [(EXAMPLES[name], EXAMPLES[name].on("cpu")) for name in PLAIN]
for example, inputs in small * 20:
    evaluate(example, inputs)
{setup}
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = read_status("VmRSS")
{work}
print(read_status("VmHWM") - before)
"""


def measure_peak_bytes(setup, work):
    """How far `work` raises the resident memory of a fresh process."""
    command = [sys.executable, "-c", PROBE.format(setup=setup, work=work)]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@on_linux
def test_mmd_memory_is_linear_in_the_rows():
    tenth, whole = (
        measure_peak_bytes(f"x, y = rows({n}, 64), rows({n}, 64)", "mmd(x, y).backward()") for n in (2000, 20_000)
    )
    assert whole < 150 * MB
    assert whole < 12 * tenth + 10 * MB


@on_linux
@pytest.mark.parametrize(
    ("setup", "work"),
    [
        ("x, y = rows(7000, 4), rows(93_000, 4)", "mmd(x, y).backward()"),
        ("x = rows(200_000, 4)", "MultipleKernelMaximumMeanDiscrepancy([GaussianKernel()], True)(x, x + 1).backward()"),
        ("x, y = rows(12_000, 8), rows(12_000, 3)", "cka(x, y, kernel='energy').backward()"),
        ("x = rows(12_000, 8)", "pairwise_mmd(x, torch.arange(12_000) % 30).sum().backward()"),
        ("x, c = rows(4096, 256), rows(345, 256)", "js_divergence(x, c).sum().backward()"),
        ("x, c = rows(100_000, 8), rows(1000, 8)", "pseudo_label(x, c)"),
    ],
    ids=["unequal mmd", "linear mmd", "cka", "pairwise_mmd", "js_divergence", "pseudo_label"],
)
def test_no_large_intermediate_is_held(setup, work):
    assert measure_peak_bytes(setup, work) < 150 * MB  # the intermediate would take 400 MB to 640 GB


@on_linux
def test_memory_is_flat_over_100_000_calls():
    assert measure_peak_bytes("", "for example, inputs in small * 20_000: evaluate(example, inputs)") < 3 * MB


def test_kernel_matrix_past_2_to_the_31_elements():
    x = torch.randn(46_400, 2, dtype=torch.bfloat16, requires_grad=True)
    kernel = gaussian_kernel(x, sigma=1.0)
    assert kernel.numel() > 2**31
    last = x.detach()[-3:].double().requires_grad_()
    expected = reference.gaussian_kernel(last, x.detach().double(), sigma=1.0)
    assert_within(kernel[-3:], expected, 2**-7)
    # Half the gradient of Σ K², without a second matrix of this size.
    gradient = torch.autograd.grad(kernel, x, kernel.detach())[0]
    assert_within(gradient[-3:], torch.autograd.grad(expected.square().sum(), last)[0], 2**-5)


def test_logits_past_2_to_the_31_elements():
    logits = torch.zeros(2**16 + 2, 2**15, dtype=torch.bfloat16)
    logits[-2:] = torch.randn(2, 2**15)
    target = torch.arange(len(logits)) % 2**15
    last = logits[-2:].double().requires_grad_()
    expected = reference.cross_entropy_entropy(last, target[-2:], entropy_weight=0.5, reduction="none")
    losses = cross_entropy_entropy(logits.requires_grad_(), target, entropy_weight=0.5, reduction="none")
    assert_within(losses[-2:], expected, 1e-5)
    assert_within(losses[:-2], torch.full((2**16,), 1.5 * math.log(2**15)), 1e-5)
    assert_within(
        torch.autograd.grad(losses.sum(), logits)[0][-2:], torch.autograd.grad(expected.sum(), last)[0], 2**-7
    )


@pytest.mark.parametrize("name", PLAIN)
def test_rows_more_than_2_to_the_31_elements_apart(name):
    first, *rest = EXAMPLES[name].on(CPU, torch.bfloat16, rows=3)
    apart = first.new_empty(2**31 + 100).as_strided(first.shape, (2**30 + 8, 1))  # untouched pages cost nothing
    apart.copy_(first.detach()).requires_grad_()
    for actual, expected in zip(
        evaluate(EXAMPLES[name], [apart, *rest]), evaluate(EXAMPLES[name], [first, *rest]), strict=True
    ):
        assert_all_within(actual, expected, 2**-7)


def run(job):
    name, inputs = job
    values, gradients = evaluate(EXAMPLES[name], inputs)
    return [tensor.detach() for tensor in values + gradients]


def make_jobs():
    return [(name, EXAMPLES[name].on(CPU, None, rows, 70)) for rows in (40, 300, 130) for name in EXAMPLES]


def test_calls_from_several_python_threads():
    work = make_jobs()
    with threads(2), ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        assert_same_bits(list(pool.map(run, work * 20)), [run(job) for job in work] * 20)


@on_linux
def test_calls_in_forked_data_loader_workers():
    work = make_jobs()
    with threads(2):
        expected = [run(job) for job in work]  # starts the parent's thread pool, which a fork does not inherit
        options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        for actual, expected_tensors in zip(
            torch.utils.data.DataLoader(work, collate_fn=run, **options), expected, strict=True
        ):
            assert_all_within(actual, expected_tensors, 1e-4)
