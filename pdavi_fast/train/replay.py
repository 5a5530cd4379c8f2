"""Running the steps of one phase: on a GPU by replaying a CUDA graph, and eagerly where that would not be the same."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pdavi_fast.ranks import Ranks, seed_torch
from pdavi_fast.train.cuda_graphs import capture
from pdavi_fast.train.feeds import StepInputs
from pdavi_fast.train.python_state import PythonState
from pdavi_fast.train.training import Training

log = logging.getLogger(__name__)

WATCHED_STEPS = 2  # the first may build what is lazy, and the second must change nothing


def can_capture(ranks: Ranks) -> bool:
    """With several ranks a step holds a reduction, and all would have to agree on every trial and fallback."""
    return ranks.device.type == "cuda" and ranks.count == 1


class StepRunner:
    """A replay runs no Python. So a caller's term or backbone is first watched for some eager steps, and is captured
    only if they leave its Python state as it was."""

    def __init__(self, training: Training, phase: range) -> None:
        self.training, self.phase = training, phase
        self._eager = not can_capture(training.ranks)
        self._watched = training.callers_modules(phase)
        self._states: list[PythonState] = []
        self._static_inputs: StepInputs = {}
        self._replay: Callable[[], Tensor] | None = None

    def __call__(self, inputs: StepInputs, *, seed: int) -> Tensor:
        watching = bool(self._watched) and len(self._states) < WATCHED_STEPS
        if not (self._eager or watching or self._replay):
            self._capture(inputs)
        if self._replay and _layout(inputs) != _layout(self._static_inputs):
            self._fall_back("the batches differ in shape")
        seed_torch(seed, self.training.device)  # a replay reads the generator's seed and offset afresh
        if self._replay:
            for name, tensor in inputs.items():
                self._static_inputs[name].copy_(tensor)
            return self._replay().clone()
        losses = self.training.step(self.phase, {name: x.to(self.training.device) for name, x in inputs.items()})
        if watching and not self._eager:
            self._watch()
        return losses

    def _watch(self) -> None:
        self._states.append(state := PythonState(self._watched))
        if state.opaque:
            self._fall_back(f"a term or the backbone uses {state.opaque[0]}, whose state cannot be seen")
        elif state != self._states[0]:
            self._fall_back("a term or the backbone keeps state in Python")

    def _capture(self, inputs: StepInputs) -> None:
        """Capture needs trial steps. Whatever they change is put back, so a run does not depend on where it resumed."""
        training = self.training
        self._static_inputs = static = {name: x.to(training.device, copy=True) for name, x in inputs.items()}
        saved = {tensor: tensor.detach().clone() for tensor in self._tensors()}
        try:
            self._replay = capture(lambda: training.step(self.phase, static), training.device)
            log.debug("steps %d to %d replay a CUDA graph", self.phase.start + 1, self.phase.stop)
        except RuntimeError as error:
            self._fall_back(f"it cannot be captured ({error})")
        for tensor in self._tensors():
            if tensor not in saved:
                tensor.zero_()  # AdamW's state, which the trials have just made, starts from zero
            elif not torch.equal(tensor, saved[tensor]):
                tensor.detach().copy_(saved[tensor])

    def _tensors(self) -> list[Tensor]:
        tensors = self.training.tensors() + (self._states[-1].tensors if self._states else [])
        return [tensor for tensor in tensors if not is_lazy(tensor)]

    def _fall_back(self, reason: str) -> None:
        log.info("the training step runs eagerly, because %s", reason)
        self._eager, self._replay = True, None


def _layout(inputs: StepInputs) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in inputs.items()}
