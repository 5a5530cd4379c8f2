"""CUDA graphs on the CPU: a capture records aten calls with their tensors and numbers, and a replay repeats them.

As on a GPU, a replay runs no Python, sees changes made in place, and misses a tensor that was replaced.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pdavi_fast.train import cuda_graphs, python_state, replay

aten = torch.ops.aten


class _NoConversions(TorchFunctionMode):
    """On the CPU these reach no dispatch mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            raise RuntimeError(f"{func.__name__} waits for the device")
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Records each call. Refuses one that reads a value back, has a shape that values decide, or copies host data."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits or func is aten.lift_fresh.default:
            raise RuntimeError(f"{func} waits for the device")
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if not (func.namespace == "profiler" or func.is_view or torch.Tag.inplace_view in func.tags):
            self.calls.append((func, *arguments, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    def signature(self):
        """Everything about the calls but the values in their tensors."""
        return repr(tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), self.calls))


@contextmanager
def recording():
    with _NoConversions(), Recorder() as recorder:
        yield recorder


class SimulatedGpu:
    """Stands in for the parts of torch.cuda that capture uses."""

    def __init__(self):
        self.captures = self.replays = 0
        self.refuse_capture = False
        self.generator = mock.Mock()
        self._watching = ExitStack()

    def new_graph(self):
        graph = mock.NonCallableMock(calls=None)
        graph.replay = lambda: self._replay(graph.calls)
        return graph

    @contextmanager
    def capturing(self, graph, **_):
        with recording() as recorder:
            yield
        if self.refuse_capture:
            raise RuntimeError("operation failed due to a previous error during capture")
        graph.calls = recorder.calls
        self.captures += 1

    def set_sync_debug_mode(self, mode):
        self._watching.enter_context(recording()) if mode == "error" else self._watching.close()

    @torch.no_grad()
    def _replay(self, calls):
        self.replays += 1
        for func, args, kwargs, recorded in calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and not func._schema.is_mutable:
                    old.copy_(new)


@contextmanager
def simulated_gpu():
    gpu = SimulatedGpu()
    cuda = mock.patch.multiple(
        torch.cuda,
        Stream=mock.Mock(),
        current_stream=mock.Mock(),
        stream=nullcontext,
        CUDAGraph=gpu.new_graph,
        graph=gpu.capturing,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=gpu.set_sync_debug_mode,
        default_generators={None: gpu.generator},
    )
    with (
        cuda,
        mock.patch.object(replay, "can_capture", lambda _: True),
        # The CPU's tensors and generator are the device's here.
        mock.patch.object(python_state, "host_version", lambda _: 0),
        mock.patch.object(cuda_graphs, "host_random_state", lambda: torch.zeros(1)),
    ):
        yield gpu
