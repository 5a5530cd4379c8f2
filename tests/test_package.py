"""What importing the package loads and offers."""

import subprocess
import sys

import pytest

import pdavi_fast
from pdavi_fast.timing.workloads import WORKLOADS
from tests.support import assert_within


def modules_after(program):
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_the_kernels_load_nothing_beyond_torch():
    program = "import torch; from pdavi_fast import *; entropy(torch.rand(4, 2, requires_grad=True), 'sum').backward()"
    added = {name.partition(".")[0] for name in modules_after(program) - modules_after("import torch")}
    assert added - sys.stdlib_module_names <= {"pdavi_fast", "torch"}


def test_every_export_resolves():
    assert [name for name in pdavi_fast._MODULE_BY_NAME if getattr(pdavi_fast, name).__name__ != name] == []
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = pdavi_fast.nothing


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_timed_peer_computes_what_we_do(name):
    workload = WORKLOADS[name]
    inputs = workload.inputs(workload.shapes["small"])
    assert_within(workload.peer(*inputs), workload.function(*inputs), 1e-4)
