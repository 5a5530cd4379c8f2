"""Recover the logits of a network that ends in a sigmoid.

A sigmoid rounds to 1 from a logit of 17 in float32 and of 6.5 in bfloat16, so a loss on its output has no gradient for
the predictions with the largest error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pdavi_fast.backends.protocol import get_accumulator_dtype
from pdavi_fast.reference import floored_log

_aten = torch.ops.aten  # TorchScript and exported programs call these operators instead of the Python functions
_SIGMOID_FUNCTIONS = (torch.sigmoid, Tensor.sigmoid, torch.special.expit, _aten.sigmoid.default)
_VALUE_PRESERVING_FUNCTIONS = (
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze, Tensor.contiguous, Tensor.float),
    *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
    *(_aten.view.default, _aten.reshape.default, _aten.flatten.using_ints),
    *(_aten.squeeze.default, _aten.squeeze.dim, _aten.unsqueeze.default),
)
# After one of these the gradient must pass through the probabilities. FSDP, for example, hooks a network's output.
_INVALIDATING_FUNCTIONS = (Tensor.__setitem__, Tensor.register_hook, Tensor.retain_grad)


class _SigmoidRecorder:
    """Records the input of the most recent sigmoid, and the tensor that currently holds its output."""

    def __init__(self) -> None:
        super().__init__()
        self.logits: Any = None
        self.probabilities: Any = None
        self.requires_grad = False  # false inside an autograd.Function, for example

    def record_call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and func in _SIGMOID_FUNCTIONS:
            self.logits, self.probabilities = args[0], result
            self.requires_grad = torch.is_grad_enabled() and args[0].requires_grad
        elif args and self.probabilities is not None and args[0] is self.probabilities:
            if func in _VALUE_PRESERVING_FUNCTIONS:
                self.probabilities = result
            elif func in _INVALIDATING_FUNCTIONS or result is self.probabilities:  # the latter is an in-place operation
                self.probabilities = None
        return result


class _SigmoidFunctionMode(_SigmoidRecorder, TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.record_call(func, args, kwargs)


class _SigmoidDispatchMode(_SigmoidRecorder, TorchDispatchMode):
    """For TorchScript, which bypasses `__torch_function__`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.record_call(func, args, kwargs)


def compute_logits(network: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """Return the logits of the probabilities `network(features)`, in at least float32.

    If the last operation of `network` is a sigmoid, they are its input and do not saturate.
    """
    recorder: _SigmoidDispatchMode | _SigmoidFunctionMode
    if isinstance(network, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        # After two calls the optimising executor would move the sigmoid into a subgraph with detached tensors.
        with torch.jit.optimized_execution(False), _SigmoidDispatchMode() as recorder:
            output = network(features)
    else:
        recorder = _SigmoidFunctionMode()
        with recorder:
            output = network(features)
    if output is recorder.probabilities and output.requires_grad == recorder.requires_grad:
        return recorder.logits.to(get_accumulator_dtype(output)).reshape(output.shape)
    output = output.to(get_accumulator_dtype(output))
    return floored_log(output) - floored_log(1 - output)
