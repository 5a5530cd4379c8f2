"""Connects a back-end function to autograd, to torch's tracers and to `torch.func`."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from pdavi_fast.backends import select_implementation
from pdavi_fast.backends.blocks import get_widest_dtype
from pdavi_fast.backends.protocol import Call
from pdavi_fast.ops.batches import run_batched
from pdavi_fast.ops.transforms import OpaqueFunction, TensorFunction, move_batch_dimensions

Outputs = TypeVar("Outputs")
Gradients = Mapping[str, Tensor | None]

LIBRARY = torch.library.Library("pdavi_fast", "DEF")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_FIELDS = frozenset({*_PLAIN_TENSORS, type(None), bool, int, float, list, tuple})
# Numbers that may change every step reach a tracer as tensors, so that it does not specialise on them.
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | Tensor: "Tensor",
    Sequence[float] | Tensor: "Tensor",
    Sequence[str]: "str[]",
    Sequence[bool]: "bool[]",
    Sequence[int]: "SymInt[]",
    bool: "bool",
    int: "int",
    float: "Scalar",
}


def is_transformed() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is active."""
    return _are_functorch_transforms_active() or (forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled())


def is_traced(tensor: Tensor) -> bool:
    """Return whether operations on `tensor` are recorded or intercepted, so that its memory must not be read."""
    return (
        is_compiling()
        or type(tensor) not in _PLAIN_TENSORS
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or tensor.is_meta
        or _are_functorch_transforms_active()
        or (forward_ad._current_level >= 0 and is_transformed())
        or is_legacy_batchedtensor(tensor)  # a gradient under `jacobian(vectorize=True)`
    )


class Operator:
    """Runs calls of `call_type`, a named tuple as in `protocol`, whose fields also give the schema of a torch operator.

    Tracers (torch.compile, export, dispatch modes) and tensor subclasses see that operator,
    `torch.ops.pdavi_fast.<name>.<overload>`. An ordinary eager call goes straight to the back end, because on a batch
    of 72 rows the dispatcher costs more than the arithmetic.

    `save(ctx, call, outputs)` and `backward(ctx, grad)` differentiate the first output, and `backward` gives gradients
    by the call's field names. `compute` replaces the choice of a back end. `upstream` names the field that may hold an
    upstream gradient, if that is not the first. With `batched` the call takes a batch dimension, so `vmap` makes one
    call instead of a loop. `refresh(call)` updates the fields that depend on `requires_grad`, which a transform hides
    until it unwraps the tensors.
    """

    def __init__(
        self,
        call_type: Any,
        *,
        save: Callable[[Any, Any, Any], None] | None = None,
        backward: Callable[[Any, Tensor], Gradients] | None = None,
        compute: Callable[[Any], Any] | None = None,
        overload: str = "",
        upstream: str | None = None,
        batched: bool = False,
        refresh: Callable[[Any], Any] | None = None,
    ) -> None:
        self.name = re.sub(r"(?<=.)(?=[A-Z])", "_", call_type.__name__).lower()
        self.call_type, self.compute, self.batched, self.refresh = call_type, compute, batched, refresh
        self.outputs_type = get_type_hints(call_type.allocate_outputs)["return"]
        types = {field: _SCHEMA_TYPES[hint] for field, hint in get_type_hints(call_type).items()}
        self.is_tensor_field = [schema_type == "Tensor" for schema_type in types.values()]
        self.torch_operator = self._register_operator(types, overload)
        self.traced_index = call_type._fields.index(upstream) if upstream else 0
        self.attach_backward: Any = None
        if batched:
            torch.library.register_vmap(self.torch_operator, self._vmap_operator, lib=LIBRARY)
        if save is not None and backward is not None:
            self._register_autograd(save, backward)
            # Autograd receives only the fields up to the last tensor, because each argument adds overhead.
            is_tensor = [schema_type.startswith("Tensor") for schema_type in types.values()]
            self.autograd_field_count = len(is_tensor) - is_tensor[::-1].index(True)
            fields = call_type._fields[: self.autograd_field_count]
            self.attach_backward = get_direct_apply(
                _build_autograd_function(call_type.__name__, fields, save, backward)
            )

    def __call__(self, call: Call[Outputs]) -> Outputs:
        if is_traced(call[self.traced_index]) or not (
            _PLAIN_FIELDS.issuperset(map(type, call)) or _has_plain_tensors(call)
        ):
            return self._run_traced(call)
        outputs = (self.compute or select_implementation(self.name, call))(call)
        if self.attach_backward is not None and torch.is_grad_enabled():
            inputs = call[: self.autograd_field_count]
            if _any_requires_grad(*inputs):
                self.attach_backward((call, outputs), *inputs)
        return outputs

    def _run_traced(self, call: Call[Outputs]) -> Outputs:
        if not is_compiling():
            return self._run_transformed(call) if is_transformed() else self._dispatch_call(call)
        if self.attach_backward is not None and forward_ad._current_level >= 0:
            # The torch operator has no forward-mode rule, so the compiler must leave this call to eager mode.
            torch._dynamo.graph_break(msg="pdavi_fast cannot compile forward-mode derivatives (jvp, jacfwd)")
            return _run_eagerly(self, call)
        return self._dispatch_call(call)

    def _build_arguments(self, call: Call[Any]) -> list[Any]:
        """Return the fields of `call` with the types of the schema."""
        fields = zip(call, self.is_tensor_field, strict=True)
        return [convert_to_tensor(value, call[0]) if is_tensor else value for value, is_tensor in fields]

    def _dispatch_call(self, call: Call[Outputs]) -> Outputs:
        for field, value in zip(self.call_type._fields, call, strict=True):
            if type(value).__name__ == "DTensor":
                raise TypeError(
                    f"{field} is a DTensor: pass its .full_tensor() for all ranks' rows, or .to_local() for this rank's"
                )
        return self._wrap_outputs(self.torch_operator(*self._build_arguments(call)))

    def _run_transformed(self, call: Call[Outputs]) -> Outputs:
        fields = dict(zip(self.call_type._fields, call, strict=True))
        names = [name for name, value in fields.items() if isinstance(value, Tensor)]
        tensors = [fields.pop(name) for name in names]

        def run_unwrapped(*unwrapped: Tensor) -> tuple[Tensor, ...]:
            call = self.call_type(**fields, **dict(zip(names, unwrapped, strict=True)))
            call = call if self.refresh is None else self.refresh(call)
            outputs = run_batched(self, call) if self.batched else self(call)
            return (outputs,) if self.outputs_type is Tensor else tuple(outputs)

        differentiable_count = int(self.attach_backward is not None)
        function = TensorFunction(run_unwrapped, differentiable_count, batched=self.batched, is_operator=True)
        outputs = OpaqueFunction.apply(function, *tensors)
        return self._wrap_outputs(outputs[0] if self.outputs_type is Tensor else outputs)

    def _vmap_operator(self, info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        """Apply `vmap` to the torch operator, as a compiled or exported program does."""
        call = self.call_type(*move_batch_dimensions(arguments, in_dims, info.batch_size))
        return tuple(run_batched(self._dispatch_call, call if self.refresh is None else self.refresh(call))), 0

    def _wrap_outputs(self, outputs: Any) -> Any:
        return outputs if self.outputs_type is Tensor else self.outputs_type(*outputs)

    def _register_operator(self, types: dict[str, str], overload: str) -> Any:
        def compute_outputs(*arguments: Any) -> Any:
            if self.attach_backward is not None and forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
                raise RuntimeError(
                    f"pdavi_fast::{self.name} has no forward-mode derivative in a traced or exported program: "
                    "apply jvp or jacfwd to the eager function"
                )
            call = self.call_type(*arguments)
            return (self.compute or select_implementation(self.name, call))(call)

        parameters = ", ".join(f"{schema_type} {field}" for field, schema_type in types.items())
        results = (
            "Tensor" if self.outputs_type is Tensor else f"({', '.join('Tensor' for _ in self.outputs_type._fields)})"
        )
        name = f"{self.name}.{overload}" if overload else self.name
        LIBRARY.define(f"{name}({parameters}) -> {results}")
        LIBRARY.impl(name, compute_outputs, "CompositeExplicitAutograd")
        # Not torch.library.register_fake, which spends tens of milliseconds at import on finding its caller.
        LIBRARY.impl(name, lambda *arguments: self.call_type(*arguments).allocate_outputs(), "Meta")
        return getattr(getattr(torch.ops.pdavi_fast, self.name), overload or "default")

    def _register_autograd(self, save: Callable[..., None], backward: Callable[..., Gradients]) -> None:
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[1:])
            save(ctx, self.call_type(*inputs), self._wrap_outputs(output))

        def compute_gradients(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
            return tuple(map(backward(ctx, _materialize_gradient(grad)).get, self.call_type._fields))

        torch.library.register_autograd(
            self.torch_operator, compute_gradients, setup_context=setup_context, lib=LIBRARY
        )


@torch._disable_dynamo
def _run_eagerly(operator: Operator, call: Call[Outputs]) -> Outputs:
    return operator(call)


def get_direct_apply(function: Any) -> Any:
    """Return `function.apply` without its Python wrapper, which only torch.func needs and costs microseconds."""
    return super(torch.autograd.Function, function).apply


def _has_plain_tensors(call: Call[Any]) -> bool:
    return all(type(value) in _PLAIN_TENSORS for value in call if isinstance(value, Tensor))


def _materialize_gradient(grad: Tensor) -> Tensor:
    """Give `grad` storage. Autograd passes a tensor without any where it knows the gradient to be 0."""
    return grad.clone() if grad._is_zerotensor() else grad


def convert_to_tensor(value: Any, main: Tensor) -> Tensor:
    """Convert a number to a scalar, or a sequence to shape (*batch, length) for a `main` of shape (*batch, n, d)."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple | list):
        vector = torch.stack([convert_to_tensor(item, main) for item in value])
        return vector.expand(*main.shape[:-2], -1) if main.ndim > 2 else vector
    # A product stays symbolic, whereas torch.full would specialise on the value.
    return main.new_ones((), dtype=get_widest_dtype(main)) * value


def _build_autograd_function(
    name: str, fields: Sequence[str], save: Callable[..., None], backward: Callable[..., Gradients]
) -> type:
    """Return a Function that attaches `backward` to a computed output, passed in a tuple that autograd ignores."""

    def attach_output(ctx: Any, call_and_outputs: tuple[Any, Any], *_: Any) -> Tensor:
        call, outputs = call_and_outputs
        save(ctx, call, outputs)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(backward(ctx, _materialize_gradient(grad)).get, fields)

    methods = {"forward": staticmethod(attach_output), "backward": staticmethod(compute_gradients)}
    return type(name, (torch.autograd.Function,), methods)
