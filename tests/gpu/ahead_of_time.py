"""Compiles the Triton kernels for a GPU that is not there, and prints a line of JSON for each.

    python -m tests.gpu.ahead_of_time ARCHITECTURE [CALLS ...]

The real launchers run, so the signatures, constants and specialisations are the ones a GPU would get; only the launch
itself is left out. It is a program of its own because Triton chooses between compiler and interpreter at import.
"""

import json
import os
import sys
from functools import partial
from unittest import mock

import torch

from pdavi_fast import ops
from pdavi_fast.backends import use_backend
from pdavi_fast.kernel_spec import KERNEL_FORMULAS, KernelSpec
from pdavi_fast.ops.cross_entropy import cross_entropy
from pdavi_fast.ops.mmd import compute_joint_mmd
from pdavi_fast.timing.peers import ALPHAS
from tests.gpu.compiled_form import describe_kernel


def make_matrix(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def make_labels(row_count):
    return torch.zeros(row_count, dtype=torch.int64)


def call_with_every_option(n, class_count, dtype):
    weights = {"class_weight": torch.ones(class_count), "sample_weight": torch.ones(n), "entropy_weight": torch.ones(n)}
    logits = make_matrix(n, class_count, dtype=dtype)
    return ops.cross_entropy_entropy(logits, make_labels(n), label_smoothing=0.1, reduction="none", **weights)


def call_rowwise(n, m, dtype=torch.float32, width=256, class_count=345):
    x, y = make_matrix(n, width, dtype=dtype), make_matrix(m, width, dtype=dtype)
    yield ops.js_divergence(x, y)
    yield ops.pseudo_label(x, y, temperature=1 / n)[1]
    yield ops.cross_entropy_entropy(make_matrix(n, class_count, dtype=dtype), make_labels(n), entropy_weight=1 / n)
    yield ops.entropy(make_matrix(n, class_count, dtype=dtype))
    yield call_with_every_option(n, class_count, dtype)
    yield cross_entropy(x, make_labels(n), torch.ones(width), -100, 0.0, "mean")


def call_rowwise_with_options(dtype=torch.float32):
    x, y = make_matrix(4200, 256, dtype=dtype), make_matrix(31, 256, dtype=dtype)
    yield ops.js_divergence(x, y, from_logits=False)
    yield ops.pseudo_label(x, y, temperature=torch.ones(()), threshold=torch.ones(()))[1]
    yield call_with_every_option(2, 250_000, dtype)


def call_every_row_tile(dtype=torch.float32):
    for width in (7, 32, 127, 256, 345, 4096):
        x = make_matrix(300, width, dtype=dtype)
        yield ops.cross_entropy_entropy(x, make_labels(300))
        yield ops.entropy(x)
        yield ops.js_divergence(x, x)
        yield ops.pseudo_label(x[:, :4], x.T[:, :4])[1]


def call_one_pass():
    """Cross-entropy on a row that fits in registers, and on one that is read twice."""
    yield ops.cross_entropy_entropy(make_matrix(3, 4096), make_labels(3), entropy_weight=0.1)
    yield ops.cross_entropy_entropy(make_matrix(3, 128_256, dtype=torch.bfloat16), make_labels(3), entropy_weight=0.1)


def call_with_other_layouts():
    x, y = make_matrix(67, 300).T, make_matrix(31, 134)[:, ::2]
    yield ops.gaussian_kernel(x, y).sum()
    yield ops.mmd(x, y)
    yield ops.js_divergence(x, y).sum()
    yield ops.cross_entropy_entropy(x, make_labels(300))
    yield from call_rowwise(300, 31, width=1, class_count=1)


def call_mmd(*shape, dtype=torch.float32, kernel="gaussian"):
    x = make_matrix(*shape, dtype=dtype)
    yield ops.mmd(x, x, kernel=kernel, alphas=ALPHAS)


def call_matrix_and_mmd(*shape, dtype=torch.float32, kernel="gaussian"):
    yield ops.kernel_matrix(make_matrix(*shape, dtype=dtype), kernel=kernel)
    yield from call_mmd(*shape, dtype=dtype, kernel=kernel)


def call_with_new_sizes():
    """After "rowwise", "direct" and "planes", none of these may compile anything."""
    for row_count in (2, 16, 37, 400):
        yield from call_rowwise(row_count, 31)
        yield ops.mmd(make_matrix(31, 256), make_matrix(row_count, 256), sigmas=[row_count, 1 / row_count, 0.3])
    for shape in ((1040, 256), (4096, 256)):
        yield from call_matrix_and_mmd(*shape)
    yield ops.mmd(make_matrix(777, 256), make_matrix(1, 256), alphas=[3, 6, 12, 24, 48])


def call_direct(dtype=torch.float32):
    x, y = make_matrix(300, 256, dtype=dtype), make_matrix(31, 256, dtype=dtype)
    yield ops.mmd(x, y, sigmas=[37.5, 4.4, 2.0], x_weight=None if dtype is torch.float32 else torch.ones(300))


def call_planes_with_options(dtype=torch.float32):
    x, y = make_matrix(4200, 256, dtype=dtype), make_matrix(301, 256, dtype=dtype)
    yield ops.gaussian_kernel(x, y, sigma=torch.ones(()))
    yield ops.mmd(x, y, sigmas=torch.ones(2), x_weight=torch.ones(4200), y_weight=torch.ones(301))
    yield ops.mmd(x.detach(), y.detach())


def call_joint_mmd(n, m):
    spec = KernelSpec(["gaussian", "laplace", "imq", "cauchy", "gaussian"], [0.5, 1.0, 2.0, 1.0, 1.0], [True] * 5)
    x, y = make_matrix(n, 319), make_matrix(m, 319)
    yield compute_joint_mmd(x, y, spec, widths=[256, 32, 31], counts=[3, 1, 1], unbiased=True, offset=0.1).value


def call_weighted_sums(row_count, dtype=torch.float32):
    x, weights = make_matrix(row_count, 256, dtype=dtype), torch.ones(row_count, 65)
    yield ops.mmd(x[:9].detach(), x[:9].detach(), x_weight=weights[:9, 0])
    yield ops.class_mmd(x, x, weights, weights)
    yield ops.cka(x, x.detach(), kernel="laplace")


def call_other_sums(row_count, dtype=torch.float32, kernel="gaussian"):
    x = make_matrix(row_count, 256, dtype=dtype)
    yield ops.kernel_product(x, x, torch.ones(row_count, 65), kernel=kernel)
    yield ops.pairwise_mmd(x, make_labels(row_count), group_count=30, kernel=kernel)
    yield ops.hsic(x, x[:, :31], kernel=kernel)


CALLS = {
    "rowwise": partial(call_rowwise, 300, 31),
    "one-pass": call_one_pass,
    "direct": call_direct,
    "planes": partial(call_matrix_and_mmd, 1024, 256),
    "new-sizes": call_with_new_sizes,
    "planes-narrow": partial(call_mmd, 2048, 16),
    "planes-sums": partial(call_weighted_sums, 1024),
    "planes-bfloat16": partial(call_matrix_and_mmd, 1024, 256, dtype=torch.bfloat16),
    **{
        f"planes-{kernel}": partial(call_matrix_and_mmd, 1024, 256, kernel=kernel)
        for kernel in KERNEL_FORMULAS
        if kernel != "gaussian"
    },
    "planes-odd": partial(call_matrix_and_mmd, 8321, 250),
    "planes-wide": partial(call_matrix_and_mmd, 1024, 2048),
    "planes-64": partial(call_matrix_and_mmd, 2048, 64, kernel="laplace"),
    "planes-bfloat16-128": partial(call_mmd, 1024, 128, dtype=torch.bfloat16),
    "planes-float16": partial(call_matrix_and_mmd, 1024, 256, dtype=torch.float16),
    "planes-options": call_planes_with_options,
    "planes-joint": partial(call_joint_mmd, 4200, 31),
    "planes-other-sums": partial(call_other_sums, 1024),
    "planes-polynomial-sums": partial(call_other_sums, 1024, torch.bfloat16, "polynomial"),
    "direct-float64": partial(call_direct, torch.float64),
    "direct-joint": partial(call_joint_mmd, 36, 31),
    "direct-sums": partial(call_other_sums, 36, torch.float64, "energy"),
    "options": call_rowwise_with_options,
    "row-tiles": call_every_row_tile,
    "odd-widths": partial(call_rowwise, 300, 31, width=67, class_count=21_841),
    "other-layouts": call_with_other_layouts,
    "float16": partial(call_rowwise, 300, 31, torch.float16),
    "bfloat16-options": partial(call_rowwise_with_options, torch.bfloat16),
    "bfloat16-row-tiles": partial(call_every_row_tile, torch.bfloat16),
    "float64-options": partial(call_rowwise_with_options, torch.float64),
    "float64-row-tiles": partial(call_every_row_tile, torch.float64),
}
OPERATION_FUNCTIONS = ("STORE_VALUES", "MAP_VALUES", "SUM_VALUES", "COMPUTE_WEIGHTS")


def describe_launch(kernel, arguments):
    values = dict(zip(kernel.arg_names, arguments, strict=True))
    functions = [values[name].__name__ for name in OPERATION_FUNCTIONS if values.get(name) is not None]
    return {
        "kernel": kernel.__name__,
        "function": functions[0] if functions else "",
        "refines": bool(values.get("REFINE")),
    }


def main(architecture, *names):
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(**{"get_current_target.return_value": GPUTarget("cuda", int(architecture), 32)})
    triton.runtime.driver.set_active(driver)
    with mock.patch("pdavi_fast.backends.gpu.require_gpu"):
        import pdavi_fast.backends.triton as backend
    backend.DEVICE_TYPES = ("cpu",)
    run, seen = triton.JITFunction.run, set()

    def compile_only(kernel, *arguments, warmup, **constants):
        compiled = run(kernel, *arguments, warmup=True, **constants)
        if compiled not in seen:
            seen.add(compiled)
            print(
                json.dumps({"calls": name, **describe_launch(kernel, arguments), **describe_kernel(compiled)}),
                flush=True,
            )

    with mock.patch.object(triton.JITFunction, "run", compile_only), use_backend("triton"):
        for name in names or CALLS:
            for output in CALLS[name]():
                if output.requires_grad:
                    output.backward(torch.empty_like(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
