"""What a back end computes.

A call is a named tuple of an operation's arguments, and a back end has a function from each call that it serves to that
call's outputs. It owns no autograd and checks no shapes. Inputs have any strides and may have no rows or columns. The
two main inputs of an operation share a device and one of the four float dtypes; weights, tensor-valued settings and
upstream gradients may be of any of the four. Outputs are new and contiguous, as `allocate_outputs` makes them.
"""

from collections.abc import Callable
from typing import Protocol, TypedDict

from torch import Tensor

from pdavi_fast.backends.protocol.common import Call, get_accumulator_dtype
from pdavi_fast.backends.protocol.pairwise import (
    KernelForms,
    KernelMatrix,
    KernelMatrixBackward,
    KernelMatrixOutputs,
    KernelProduct,
    KernelSumBackward,
    KernelSumOutputs,
    KernelSumSigmaGradients,
    MedianDistance,
    Mmd,
    MmdOutputs,
    MmdSettingGradients,
    MmdSettingGradientsOutputs,
    MmdTest,
    MmdTestResult,
    PairedKernelSums,
    PairedKernelSumsBackward,
    PairedKernelSumsOutputs,
    PairGradients,
    SignedColumns,
    compute_mmd_noise_floor,
)
from pdavi_fast.backends.protocol.rowwise import (
    MEAN,
    NONE,
    SUM,
    WEIGHTED_MEAN,
    CrossEntropyEntropy,
    CrossEntropyEntropyBackward,
    CrossEntropyOutputs,
    Entropy,
    EntropyBackward,
    JsDivergence,
    JsDivergenceBackward,
    JsGradients,
    PseudoLabel,
    PseudoLabelOutputs,
    RowProducts,
    ScaleInPlace,
)

__all__ = [
    "MEAN",
    "NONE",
    "SUM",
    "WEIGHTED_MEAN",
    "Backend",
    "Call",
    "CrossEntropyEntropy",
    "CrossEntropyEntropyBackward",
    "CrossEntropyOutputs",
    "Entropy",
    "EntropyBackward",
    "JsDivergence",
    "JsDivergenceBackward",
    "JsGradients",
    "KernelForms",
    "KernelMatrix",
    "KernelMatrixBackward",
    "KernelMatrixOutputs",
    "KernelProduct",
    "KernelSumBackward",
    "KernelSumOutputs",
    "KernelSumSigmaGradients",
    "MedianDistance",
    "Mmd",
    "MmdOutputs",
    "MmdSettingGradients",
    "MmdSettingGradientsOutputs",
    "MmdTest",
    "MmdTestResult",
    "Operations",
    "PairGradients",
    "PairedKernelSums",
    "PairedKernelSumsBackward",
    "PairedKernelSumsOutputs",
    "PseudoLabel",
    "PseudoLabelOutputs",
    "RowProducts",
    "ScaleInPlace",
    "SignedColumns",
    "compute_mmd_noise_floor",
    "get_accumulator_dtype",
]


class Operations(TypedDict, total=False):
    """A back end's functions. One that it leaves out goes to the next back end."""

    kernel_matrix: Callable[[KernelMatrix], KernelMatrixOutputs]
    kernel_matrix_backward: Callable[[KernelMatrixBackward], PairGradients]
    mmd: Callable[[Mmd], MmdOutputs]
    kernel_product: Callable[[KernelProduct], KernelSumOutputs]
    kernel_forms: Callable[[KernelForms], KernelSumOutputs]
    kernel_sum_backward: Callable[[KernelSumBackward], PairGradients]
    paired_kernel_sums: Callable[[PairedKernelSums], PairedKernelSumsOutputs]
    paired_kernel_sums_backward: Callable[[PairedKernelSumsBackward], PairGradients]
    signed_columns: Callable[[SignedColumns], Tensor]
    row_products: Callable[[RowProducts], Tensor]
    js_divergence: Callable[[JsDivergence], Tensor]
    js_divergence_backward: Callable[[JsDivergenceBackward], JsGradients]
    pseudo_label: Callable[[PseudoLabel], PseudoLabelOutputs]
    cross_entropy_entropy: Callable[[CrossEntropyEntropy], CrossEntropyOutputs]
    cross_entropy_entropy_backward: Callable[[CrossEntropyEntropyBackward], Tensor]
    scale_in_place: Callable[[ScaleInPlace], Tensor]
    entropy: Callable[[Entropy], Tensor]
    entropy_backward: Callable[[EntropyBackward], Tensor]


class Backend(Protocol):
    """The module `pdavi_fast.backends.<name>`. An ImportError from it says why it is missing."""

    @property
    def OPERATIONS(self) -> Operations: ...

    @property
    def DEVICE_TYPES(self) -> tuple[str, ...] | None:
        """None stands for all."""

    def describe_status(self) -> str:
        """A few words on what it runs on."""
