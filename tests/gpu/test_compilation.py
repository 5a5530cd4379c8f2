"""The kernels compile for sm_80 and sm_90, within shared memory and in the form that is fast. No GPU is needed."""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pybind11
import pytest

from tests.gpu.ahead_of_time import CALLS
from tests.gpu.compiled_form import read_resource_usage
from tests.gpu.on_host import ROOT

# What a block may have on every GPU from compute capability 8.0 on; and without asking for more.
SHARED_BYTES, STATIC_SHARED_BYTES = 99 * 1024, 48 * 1024
# Every kernel, on Hopper. The other calls vary the families, dtypes, tiles and strides.
DEFAULT_CALLS = ("rowwise", "one-pass", "direct", "planes", "new-sizes", "planes-narrow", "planes-sums")
TILES, STREAMING, PRODUCT = "compute_tiles_kernel", "_stream_mmd_tiles_kernel", "_multiply_block_kernel"
# The kernels on tensor cores, and the types that they multiply.
OPERAND_TYPES = {TILES: {"bf16", "f16"}, STREAMING: {"bf16", "f16"}, PRODUCT: {"bf16"}}
# Tensor-core tiles are worth a few spilled registers. The kernels that run only after cancellation may spill more.
MAX_SPILLED_BYTES, MAX_SPILLED_BYTES_AFTER_CANCELLATION = 250, 1500

triton = pytest.importorskip("triton")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


@functools.cache
def compile_calls(architecture, calls):
    command = [sys.executable, "-m", "tests.gpu.ahead_of_time", architecture, *calls]
    return [json.loads(line) for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines()]


@pytest.fixture(
    params=[
        pytest.param(("90", DEFAULT_CALLS), id="90"),
        pytest.param(("80", ("planes-narrow",)), id="80"),
        *(pytest.param((name, tuple(CALLS)), id=f"{name}-all", marks=pytest.mark.slow) for name in ("80", "90")),
    ]
)
def compilation(request):
    """An architecture, and the description of each kernel that some calls compile for it."""
    return request.param[0], compile_calls(*request.param)


def find_kernels(calls, name, all_calls=DEFAULT_CALLS):
    kernels = compile_calls("90", all_calls)
    return [
        kernel for kernel in kernels if (kernel["calls"], kernel["kernel"], kernel["refines"]) == (calls, name, False)
    ]


def get_spill_limit(kernel):
    if kernel["refines"] or kernel["kernel"] == "compute_direct_pairs_kernel":
        return MAX_SPILLED_BYTES_AFTER_CANCELLATION
    return MAX_SPILLED_BYTES if kernel["kernel"] in (*OPERAND_TYPES, "_compute_saved_kernel_tiles_kernel") else 0


def test_triton_kernels_fit_in_registers_and_shared_memory(compilation):
    _, kernels = compilation
    assert [kernel for kernel in kernels if kernel["spilled"] > get_spill_limit(kernel)] == []
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES or kernel["atomics"]] == []


def test_every_triton_kernel_is_compiled_and_only_the_expected_ones_use_tensor_cores():
    sources, kernels = (ROOT / "pdavi_fast/backends/triton").rglob("*.py"), compile_calls("90", DEFAULT_CALLS)
    declared_count = sum(path.read_text().count("\n@declare_kernel") for path in sources)
    assert len({kernel["kernel"] for kernel in kernels}) == declared_count
    assert all(kernel["tensor_cores"] == (kernel["kernel"] in OPERAND_TYPES) for kernel in kernels)


def test_operands_go_from_memory_to_the_tensor_cores_unchanged(compilation):
    architecture, kernels = compilation
    kernels = [kernel for kernel in kernels if kernel["kernel"] in OPERAND_TYPES and not kernel["refines"]]
    assert any(kernel["main_loops"] for kernel in kernels)
    for kernel in kernels:
        assert kernel["masked_operands"] == 0 or kernel["function"] in (
            "_store_matrix_tile",
            "_compute_upstream_weights",
        )
        for loop in kernel["main_loops"]:
            assert loop["instructions"] == [{"80": "mma", "90": "wgmma"}[architecture]]
            assert set(loop["operands"]) <= OPERAND_TYPES[kernel["kernel"]]
            assert (loop["plain_loads"], loop["branches"]) == (0, 0)
            if kernel["kernel"] == STREAMING:  # whose loop also loads norms and evaluates the kernels
                assert 16 in loop["copy_bytes"]
            else:
                assert (loop["copy_bytes"], loop["conversions"]) == ([16], 0)


def test_two_programs_of_the_matrix_and_mmd_tiles_fit_a_multiprocessor_and_store_16_bytes_at_a_time():
    kernels = find_kernels("planes", TILES)
    assert [kernel["function"] for kernel in kernels] == ["_store_matrix_tile", "sum_mmd_values"]
    assert max(kernel["registers"] for kernel in kernels) <= 128
    kernels += find_kernels("planes", "_compute_saved_kernel_tiles_kernel")
    assert min(kernel["16-byte accesses"][1] for kernel in kernels) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [TILES, PRODUCT])
def test_bfloat16_takes_one_pass_instead_of_three(name):
    float32, bfloat16 = (
        [kernel["main_loops"][0]["products"] for kernel in find_kernels(calls, name, tuple(CALLS))]
        for calls in ("planes", "planes-bfloat16")
    )
    assert float32 == [3 * count for count in bfloat16] != []


def test_one_pass_cross_entropy_moves_each_logit_in_16_bytes_and_32_warps_share_a_multiprocessor():
    whole, wide = find_kernels("one-pass", "_cross_entropy_forward_loss_kernel")
    assert [whole["16-byte accesses"], wide["16-byte accesses"]] == [[4, 4], [8, 4]]  # 64 bytes a thread, each pass
    assert max(whole["registers"], wide["registers"]) <= 64


def test_new_row_counts_and_settings_compile_nothing():
    assert [kernel["kernel"] for kernel in compile_calls("90", DEFAULT_CALLS) if kernel["calls"] == "new-sizes"] == []


@needs_nvcc
def test_cuda_kernels_were_built_and_fit():
    spec = importlib.util.find_spec("pdavi_fast._cuda")
    assert spec, "nvcc is here, but the install did not build the CUDA kernels; `pip install -v` shows why"
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-lelf", "-lptx", spec.origin], text=True)
    sources = len(list(ROOT.glob("csrc/cuda/*.cu")))
    assert [listing.count(ending) for ending in ("sm_80.cubin", "sm_90.cubin", "sm_90.ptx")] == [sources] * 3
    kernels = read_resource_usage(spec.origin)
    assert len(kernels) > 2 * sources
    assert [used for used in kernels if used["STACK"] or used["LOCAL"] or used["SHARED"] > STATIC_SHARED_BYTES] == []


def test_a_failing_nvcc_does_not_fail_the_build(tmp_path):
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    environment = {**os.environ, "CUDACXX": shutil.which("false")}
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], env=environment, check=True)
    log = subprocess.check_output(["cmake", "--build", tmp_path, "--target", "cuda"], text=True)
    assert "\nwarning: the CUDA kernels were not built" in log
