"""The ways of computing an operation that `make gpu-check` times: ours, the peers, and floors for small calls."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bench import workloads
from pdavi_fast.backends import use_backend
from pdavi_fast.timing.workloads import Operation, Workload


def _function(workload: Workload) -> Operation:
    return workload.function


def _peer(workload: Workload) -> Operation:
    return workload.peer


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable[[Workload], Operation] = field(default=_function, compare=False)
    backend: str | None = None  # to force
    tf32: bool = False
    library: str | None = None  # that must be installed
    same_result: bool = True  # as the operation, so that its error means something

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        torch.set_float32_matmul_precision("high" if self.tf32 else "highest")
        with use_backend(self.backend) if self.backend else contextlib.nullcontext():
            yield


def _compiled(workload: Workload, mode: str | None = None) -> Operation:
    torch._dynamo.config.recompile_limit = 1000  # one process compiles the same peer for many cases
    options = {"mode": mode} if torch.cuda.is_available() else {"backend": "aot_eager"}  # a rehearsal only traces
    return torch.compile(workload.peer, dynamic=False, fullgraph=True, **options)


def _graphed(workload: Workload) -> Operation:
    compiled = _compiled(workload, "reduce-overhead")

    def call(*inputs: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    return call


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first: Tensor, *rest: Tensor) -> Tensor:
        ctx.save_for_backward(first, *rest)
        return first.new_empty(())

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in pairs)


class _TwoLaunches(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs: Tensor) -> Tensor:
        return _Empty.forward(ctx, *inputs).zero_()

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, *rest = _Empty.backward(ctx, grad)
        return first.zero_(), *rest


def _apply(function: type[torch.autograd.Function], _: Workload) -> Operation:
    return function.apply


def _from_library(make: Callable[[], Operation], _: Workload) -> Operation:
    return make()


DEFAULT = Contender("default")
CUDA = Contender("cuda", backend="cuda")
TRITON = Contender("triton", backend="triton")
OURS = (DEFAULT, CUDA, TRITON)

EAGER = Contender("eager", _peer)
COMPILED = Contender("compiled", _compiled)
TF32 = Contender("compiled, TF32", _compiled, tf32=True)
GRAPHS = Contender("compiled, CUDA graphs", _graphed)
LIGER = Contender("Liger", functools.partial(_from_library, workloads.liger), library="liger_kernel", same_result=False)
KEOPS = Contender("KeOps", functools.partial(_from_library, workloads.pykeops), library="pykeops")

EMPTY = Contender("empty Function", functools.partial(_apply, _Empty), same_result=False)
TWO_LAUNCHES = Contender("Function of two launches", functools.partial(_apply, _TwoLaunches), same_result=False)
FLOORS = (EMPTY, TWO_LAUNCHES)

FLOAT64 = Contender("float64", backend="torch")  # what the errors are measured from; never timed
