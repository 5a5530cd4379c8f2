"""Capturing a function of no arguments as a CUDA graph."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def capture(function: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Returns a function that replays `function`, always into the same tensor. Raises RuntimeError if none could.

    `function` really runs twice first. Most faults show there, where they cost nothing: a capture that fails leaves
    the CUDA generator in need of repair.
    """
    stream, graph = _side_stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        # torch.cuda.graph enters this stream too, but does not leave it when the capture fails.
        with torch.cuda.stream(stream):
            function()  # compiles kernels, and makes workspaces and the optimiser's state
            with _without_the_host():
                function()
            with (
                _repairing_generator(device),
                torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
            ):
                output = function()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def host_random_state() -> Tensor:
    return torch.default_generator.get_state()


@contextmanager
def _without_the_host() -> Iterator[None]:
    """Raises on a wait for the device, and on a draw from the CPU's generator, which a graph would freeze."""
    mode, random_state = torch.cuda.get_sync_debug_mode(), host_random_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if not torch.equal(host_random_state(), random_state):
        raise RuntimeError("it draws random numbers on the CPU")


@contextmanager
def _repairing_generator(device: torch.device) -> Iterator[None]:
    """After a failed capture the generator still takes itself to be capturing, and refuses every eager draw."""
    generator = torch.cuda.default_generators[device.index]
    sound = generator.clone_state()
    try:
        yield
    except BaseException:
        generator.graphsafe_set_state(sound)
        raise
