"""The calls that `make gpu-check` times, most valuable first, and the goals for them on an H100."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bench.family_workloads import FAMILY_WORKLOADS
from bench.gpu_contenders import (
    COMPILED,
    CUDA,
    DEFAULT,
    EAGER,
    EMPTY,
    FLOORS,
    GRAPHS,
    KEOPS,
    LIGER,
    OURS,
    TF32,
    Contender,
)
from bench.sum_workloads import PERMUTATIONS
from bench.workloads import EVERY_WORKLOAD
from pdavi_fast.kernel_spec import KERNEL_FORMULAS

Figure = Literal["kernel", "wall", "memory"]


class Ahead(NamedTuple):
    """The default is `factor` times as fast as `rival`, which is otherwise the fastest peer of equal accuracy."""

    factor: float
    rival: Contender | None = None
    figure: Figure = "kernel"


class Within(NamedTuple):
    """The default takes at most `factor` times as long as `rival`."""

    factor: float
    rival: Contender
    figure: Figure = "wall"


class Under(NamedTuple):
    """The default takes less than `limit` seconds or bytes."""

    limit: float
    figure: Figure


class Clusters(NamedTuple):
    name: str
    distance: float  # the centres' spread, in units of the noise about them
    in_order: bool = False  # so that only the tiles near the diagonal hold neighbours
    count: int = 31


class Work(NamedTuple):
    """The least that a forward and backward pass must do."""

    bytes: float = 0
    flops: float = 0  # on tensor cores, in 16 bits
    logarithms: float = 0


@dataclass(frozen=True)
class Case:
    workload: str
    shape: tuple[int, ...]
    contenders: tuple[Contender, ...]
    goals: tuple[Ahead | Within | Under, ...] = ()
    dtype: torch.dtype = torch.float32
    clusters: Clusters | None = None
    exact: bool = True  # whether the same call in float64 is affordable

    @property
    def title(self) -> str:
        parts = [EVERY_WORKLOAD[self.workload].title, " × ".join(f"{size:,}" for size in self.shape)]
        parts += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.float32)
        return ", ".join(parts + ([self.clusters.name] if self.clusters else []))

    def toy(self) -> "Case":
        """For a rehearsal on a CPU."""
        shape = tuple(min(size, 3 + size % 7) for size in self.shape)
        contenders = tuple(contender for contender in self.contenders if contender != CUDA)
        return dataclasses.replace(self, shape=shape, contenders=contenders)

    @torch.no_grad()
    def inputs(self, device: str) -> list[Tensor]:
        """The same at every call."""
        inputs = EVERY_WORKLOAD[self.workload].inputs(self.shape, self.dtype, device)
        if "mmd" in self.workload:  # between equal distributions the value is too near 0 for a relative error
            for target in inputs[1::2]:
                target += 0.5
        if clusters := self.clusters:
            torch.manual_seed(1)
            centers = clusters.distance * torch.randn(clusters.count, self.shape[-1], device=device)
            for rows in inputs:
                labels = torch.randint(clusters.count, rows.shape[:1], device=device)
                rows += centers[labels.sort().values if clusters.in_order else labels]
        return inputs

    def work(self) -> Work:
        """A float32 product counts as three of 16 bits. Symmetry saves half of the distances."""
        size, rows = self.dtype.itemsize, self.shape[0]
        products = 3 if size == 4 else 1
        if self.workload in FAMILY_WORKLOADS:
            matrix_bytes = 2 * size * math.prod(self.shape[:-1]) * self.shape[-2] * self.workload.endswith("matrix")
            input_bytes = 2 * size * math.prod(self.shape) * len(FAMILY_WORKLOADS[self.workload].matrices(*self.shape))
            return Work(matrix_bytes + input_bytes, products * FAMILY_WORKLOADS[self.workload].count_flops(self.shape))
        if self.workload == "cross_entropy_entropy":
            return Work(bytes=2 * size * math.prod(self.shape))
        if self.workload == "js_divergence":
            return Work(logarithms=2 * math.prod(self.shape))
        if self.workload == "unequal_kernel":
            matrices = 3 * rows * self.shape[1] + 2 * (rows + self.shape[1]) * self.shape[2]
            return Work(bytes=size * matrices, flops=6 * products * math.prod(self.shape))
        if self.workload == "class_mmd":  # the backward pass computes the distances again
            return Work(flops=products * (2 * rows) ** 2 * (4 * self.shape[1] + 2 * self.shape[2]))
        if self.workload.endswith("mmd_test"):  # the splits are exact in 16 bits
            return Work(flops=(2 * rows) ** 2 * (products * self.shape[1] + 2 * PERMUTATIONS))
        if "mmd" in self.workload:
            return Work(flops=3 * products * (2 * rows) ** 2 * sum(self.shape[1:]))
        return Work(bytes=3 * size * rows**2, flops=3 * products * rows**2 * self.shape[1])


CLUSTERED = Clusters("31 clusters", distance=3)
DISTANT = Clusters("tight distant clusters", distance=1000)
DISTANT_IN_ORDER = Clusters("tight distant clusters in order", distance=1000, in_order=True)

LARGE = (*OURS, EAGER, COMPILED)
PRODUCTS = (*LARGE, TF32)
FAMILY = (DEFAULT, EAGER, COMPILED)
MIDDLING = (*LARGE, GRAPHS)
SMALL = (*MIDDLING, *FLOORS)

GAUSSIAN_GOALS = (Ahead(4), Ahead(1, TF32))
MMD_GOALS = (Ahead(6), Ahead(1, TF32))
SMALL_GOALS = (Within(1.5, EMPTY),)

CASES = [
    Case("gaussian_kernel", (16_384, 256), PRODUCTS, GAUSSIAN_GOALS),
    Case("mmd", (8192, 256), PRODUCTS, MMD_GOALS),
    Case("cross_entropy_entropy", (32_768, 4096), (*LARGE, LIGER), (Ahead(2),)),
    Case("mk_mmd", (36, 256), SMALL, (*SMALL_GOALS, Ahead(5, EAGER, "wall"))),
    Case("mmd", (36, 256), SMALL, SMALL_GOALS),
    Case("gaussian_kernel", (72, 256), SMALL, SMALL_GOALS),
    Case("js_divergence", (72, 31, 256), SMALL, SMALL_GOALS),
    Case("cross_entropy_entropy", (72, 31), SMALL, SMALL_GOALS),
    # No peer holds this many pairs, but for KeOps, which takes minutes a call.
    Case("mmd", (100_000, 256), (DEFAULT,), (Under(0.3, "kernel"), Under(1e9, "memory")), exact=False),
    Case("class_mmd", (8192, 256, 65), (DEFAULT, EAGER, COMPILED), (Ahead(4),)),
    Case("fixed_mmd_test", (8192, 384), (DEFAULT, EAGER, COMPILED), (Ahead(4),)),
    Case("mmd_test", (100_000, 256), (DEFAULT,), (Under(2, "wall"), Under(2e9, "memory")), exact=False),
    *(
        Case(f"{kernel}_{operation}", (row_count, 256), FAMILY, (Ahead(factor),))
        for row_count in (8192, 1000)
        for operation, factor in (("mmd", 5), ("matrix", 3))
        for kernel in KERNEL_FORMULAS
    ),
    *(
        Case(workload, shape, FAMILY, (Ahead(3),))
        for workload in ("gaussian_mmd", "energy_mmd", "gaussian_matrix")
        for shape in ((512, 32, 128), (64, 256, 128))
    ),
    *(Case(workload, (4096, 256), FAMILY, (Ahead(5),)) for workload in ("groups", "hsic", "cka")),
    *(
        Case(workload, (100_000, 256), (DEFAULT,), (Under(1, "wall"), Under(1.5e9, "memory")), exact=False)
        for workload in ("hsic", "cka", "energy_mmd")
    ),
    Case("gaussian_kernel", (8191, 250), PRODUCTS, GAUSSIAN_GOALS),
    Case("gaussian_kernel", (4096, 2048), PRODUCTS, GAUSSIAN_GOALS),
    Case("gaussian_kernel", (16_384, 256), LARGE, (Ahead(2),), dtype=torch.bfloat16),
    Case("mmd", (8192, 256), PRODUCTS, MMD_GOALS, clusters=CLUSTERED),
    Case("mmd", (4001, 250), PRODUCTS, MMD_GOALS),
    Case("mmd", (2048, 2048), PRODUCTS, MMD_GOALS),
    Case("mmd", (8192, 16), (*PRODUCTS, KEOPS), MMD_GOALS),
    Case("mmd", (8192, 256), LARGE, (Ahead(3),), dtype=torch.bfloat16),
    Case("cross_entropy_entropy", (262_144, 345), (*LARGE, LIGER), (Ahead(1.4),)),
    Case("cross_entropy_entropy", (8192, 128_256), (*LARGE, LIGER), (Ahead(1, LIGER),), dtype=torch.bfloat16),
    Case("js_divergence", (65_536, 345, 256), (*OURS, COMPILED), (Ahead(6),)),  # eager would hold 23 GB several times
    Case("fixed_mmd", (4096, 256), LARGE, clusters=DISTANT),
    Case("fixed_mmd", (4096, 256), LARGE, clusters=DISTANT_IN_ORDER),
    Case("fixed_kernel", (8192, 256), LARGE, clusters=DISTANT),
    Case("laplace_mmd", (4096, 256), FAMILY, clusters=CLUSTERED),
    Case("energy_mmd", (4096, 256), FAMILY, clusters=DISTANT),
    Case("laplace_mmd", (8192, 16), FAMILY),
    Case("energy_mmd", (8192, 2), FAMILY),
    Case("unequal_kernel", (262_144, 31, 256), PRODUCTS),
    Case("jmmd", (36, 2048, 31), SMALL),
    Case("jmmd", (4096, 256, 31), PRODUCTS),
    # Either side of where the default changes from CUDA to Triton.
    Case("mmd", (256, 2048), MIDDLING),
    Case("mmd", (700, 256), MIDDLING),
    Case("mmd", (1024, 256), MIDDLING),
    Case("gaussian_kernel", (1024, 256), MIDDLING),
    Case("gaussian_kernel", (2048, 256), MIDDLING),
    Case("unequal_kernel", (8192, 31, 256), MIDDLING),
]
