"""A wrong argument raises an error that names it, before any back end runs."""

import math

import pytest
import torch

from pdavi_fast import (
    cka,
    cross_entropy_entropy,
    entropy,
    gaussian_kernel,
    hsic,
    js_divergence,
    kernel_matrix,
    mmd,
    pairwise_mmd,
    pseudo_label,
    use_backend,
)
from pdavi_fast.backends import select_implementation

X, Y, TARGET = torch.ones(4, 3), torch.ones(5, 3), torch.zeros(4, dtype=torch.int64)
VALID = {
    gaussian_kernel: {"x": X, "y": Y},
    mmd: {"x": X, "y": Y},
    kernel_matrix: {"x": X, "y": Y},
    pairwise_mmd: {"x": X, "groups": TARGET},
    hsic: {"x": X, "y": X},
    cka: {"x": X, "y": X},
    js_divergence: {"x": X, "centers": Y},
    pseudo_label: {"x": X, "centers": Y},
    cross_entropy_entropy: {"logits": X, "target": TARGET},
    entropy: {"predictions": X},
}
NOT_MATRICES = [X[0], X[0, 0], X.long(), X.bool(), X.to(torch.complex64), X.to_sparse(), X.tolist(), X.numpy()]
NOT_BATCHED_PARTNERS = [*NOT_MATRICES, Y[:, :2], Y.double(), Y.to("meta")]
NOT_PARTNERS = [*NOT_BATCHED_PARTNERS, X[None]]
NOT_POSITIVE = [0, -1.0, math.nan, math.inf, "1"]
NOT_BATCHED_WEIGHTS = [torch.ones(7), torch.ones(4, 3), torch.ones(4, device="meta"), "abcd"]
NOT_WEIGHTS = [*NOT_BATCHED_WEIGHTS, torch.ones(4, 4), torch.ones(1, 4)]
NOT_SIGMAS = [[], *NOT_POSITIVE, torch.ones(0), torch.tensor([1.0, 0.0]), *([1.0, value] for value in NOT_POSITIVE)]
NOT_KERNELS = ["rbf", None, ["gaussian"]]
NOT_INDICES = [TARGET[:3], TARGET[:, None], TARGET.float(), TARGET.bool(), TARGET.to("meta"), [0, 0, 0, 0]]
NOT_PAIRED = {
    "x": [*NOT_MATRICES, X[None]],
    "y": [*NOT_MATRICES, X[None], Y, X.double(), X.to("meta")],
    "kernel": NOT_KERNELS,
    "x_sigmas": NOT_SIGMAS,
    "y_sigmas": NOT_SIGMAS,
}
WRONG = {
    gaussian_kernel: {
        "x": [*NOT_MATRICES, None],
        "y": NOT_BATCHED_PARTNERS,
        "sigma": [*NOT_POSITIVE, torch.tensor(0.0), torch.ones(2), [1.0]],
        "alpha": NOT_POSITIVE,
    },
    mmd: {
        "x": [*NOT_MATRICES, X[:0]],
        "y": [*NOT_BATCHED_PARTNERS, Y[:0], None],
        "kernel": NOT_KERNELS,
        "sigmas": NOT_SIGMAS,
        "alphas": [[], *NOT_POSITIVE, *([value] for value in NOT_POSITIVE)],
        "x_weight": [*NOT_BATCHED_WEIGHTS, 1.0, torch.zeros(4), torch.tensor([1, 1, -0.5, 1])],
        "y_weight": [torch.eye(6, 5), *NOT_BATCHED_WEIGHTS, torch.zeros(5), -torch.ones(5)],
    },
    kernel_matrix: {"x": NOT_MATRICES, "y": NOT_BATCHED_PARTNERS, "kernel": NOT_KERNELS, "sigmas": NOT_SIGMAS},
    pairwise_mmd: {
        "x": [*NOT_MATRICES, X[None]],
        "groups": NOT_INDICES,
        "group_count": [-1, 2.0],
        "sigmas": NOT_SIGMAS,
    },
    hsic: NOT_PAIRED,
    cka: NOT_PAIRED,
    js_divergence: {"x": NOT_MATRICES, "centers": NOT_PARTNERS},
    pseudo_label: {
        "x": NOT_MATRICES,
        "centers": [*NOT_PARTNERS, Y[:0]],
        "temperature": [*NOT_POSITIVE, torch.ones(2)],
        "threshold": ["high", None, torch.ones(2)],
    },
    cross_entropy_entropy: {
        "logits": [*NOT_MATRICES, X[:, :0]],
        "target": NOT_INDICES,
        "class_weight": [*NOT_WEIGHTS, torch.ones(3, requires_grad=True)],
        "sample_weight": NOT_WEIGHTS,
        "entropy_weight": [*NOT_WEIGHTS, None],
        "ignore_index": [0.5, None],
        "label_smoothing": [-0.1, 1.1, math.nan, None],
        "reduction": ["average", None],
    },
    entropy: {"predictions": NOT_MATRICES, "reduction": ["average"]},
}


@pytest.mark.parametrize(
    ("operation", "argument"), [(operation, argument) for operation in WRONG for argument in WRONG[operation]]
)
def test_wrong_argument_is_named(operation, argument):
    operation(**VALID[operation])
    for value in WRONG[operation][argument]:
        with pytest.raises((TypeError, ValueError), match=rf"\b{argument}\b"):
            operation(**{**VALID[operation], argument: value})


@pytest.mark.parametrize("kernel", ["energy", "polynomial"])
@pytest.mark.parametrize(
    ("operation", "argument"), [(kernel_matrix, "sigmas"), (mmd, "sigmas"), (pairwise_mmd, "sigmas"), (cka, "y_sigmas")]
)
def test_sigmas_with_a_kernel_that_has_no_bandwidth_raises(operation, argument, kernel):
    with pytest.raises(ValueError, match=rf"^{argument} must be None with kernel='{kernel}'"):
        operation(**VALID[operation], kernel=kernel, **{argument: 1.0})


def test_unknown_back_end_is_named():
    with pytest.raises(ValueError, match="'metal'"), use_backend("metal"):
        pass


def test_forced_back_end_refuses_a_device_that_it_cannot_serve():
    pytest.importorskip("pdavi_fast.backends.cpu")
    with use_backend("cpu"), pytest.raises(RuntimeError, match="cannot serve tensors on meta"):
        select_implementation("entropy", [X.to("meta")])


def test_input_changed_before_backward_is_an_error():
    logits = torch.randn(4, 3, requires_grad=True).clone()
    loss = cross_entropy_entropy(logits, TARGET)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
