"""The state of one training run, and one step of it."""

from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pdavi_fast.errors import some
from pdavi_fast.method.objective import TOTAL
from pdavi_fast.modules.group_loss import GroupLoss
from pdavi_fast.storage.formats import under
from pdavi_fast.train.feeds import FeatureFeed, StepInputs
from pdavi_fast.train.fine_tuning import TuningFeed


class Training:
    def __init__(self, feed: FeatureFeed, *, bfloat16: bool = False) -> None:
        self.feed, self.model, self.ranks, self.device = feed, feed.model, feed.ranks, feed.device
        # Cached casts last until the outermost autocast ends, and so would keep the first step's weights.
        self._precision = (
            torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False) if bfloat16 else nullcontext()
        )
        self.modules = nn.ModuleDict({"model": self.model})
        objective = self.model.objective
        for module in set(objective.modules()) - set(objective.added.modules()):  # a caller's terms choose their own
            if isinstance(module, GroupLoss):
                module.group = torch.distributed.group.WORLD if self.ranks.count > 1 else None
        groups = [self.model.parameter_group()]
        if isinstance(feed, TuningFeed):
            self.modules["backbone"] = feed.backbone
            tuned = [parameter for parameter in feed.backbone.parameters() if parameter.requires_grad]
            groups.append(groups[0] | {"params": tuned, "lr": feed.learning_rate})
        for group in groups:  # a scheduler fills a tensor in place, and a captured step then sees the new rate
            group |= {"initial_lr": group["lr"], "lr": torch.tensor(float(group["lr"]), device=self.device)}
        self.optimizer = torch.optim.AdamW(groups, fused=True, capturable=self.device.type == "cuda")
        names = {parameter: name for name, parameter in self.modules.named_parameters()}
        self.parameters = {names[parameter]: parameter for group in groups for parameter in group["params"]}
        self.done = 0  # steps, as of the last check
        self._loss_names = [TOTAL, *self.model.objective.terms]
        self._losses = torch.full((self.model.steps, len(self._loss_names)), torch.nan)
        self._unused = torch.tensor(torch.nan, device=self.device)

    def prepare(self) -> None:
        """Fits and initialises a model that has not been restored, and readies the rows."""
        if self.done == 0:
            self.model.fit_feature_map(self.feed.raw_streams())
        self.feed.start()
        if self.done == 0:
            self.model.initialise(self.feed.streams(0))
            self.ranks.broadcast(self.model.objective.added.state_dict().values())

    def phases(self) -> list[range]:
        """The steps that are left, in runs that do the same work."""
        starts = {self.done, self.model.steps, *(step for step in self.feed.phase_starts if step > self.done)}
        return [range(start, stop) for start, stop in pairwise(sorted(starts))]

    def step(self, phase: range, inputs: StepInputs) -> Tensor:
        """Trains on one batch, and returns the loss and its terms. It reads nothing back from the device."""
        self.optimizer.zero_grad()
        with self._precision:
            loss, terms = self.model(phase.start, *self.feed.batch(phase.start, inputs))
        loss.backward()
        self.ranks.average_gradients(self.parameters.values())
        self.optimizer.step()
        terms[TOTAL] = loss.detach()
        return torch.stack([terms.get(name, self._unused).to(self.device) for name in self._loss_names]).float()

    def callers_modules(self, phase: range) -> list[nn.Module]:
        """What the steps of `phase` call that is not our own code."""
        modules = list(self.model.objective.added) if phase.start >= self.model.warmup else []
        if isinstance(self.feed, TuningFeed) and phase.start >= self.feed.first_tuned_step:
            modules.append(self.feed.backbone)
        return modules

    def tensors(self) -> list[Tensor]:
        """Every tensor that a step may change."""
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return [*self.modules.parameters(), *self.modules.buffers(), *moments]

    def record(self, losses: list[Tensor]) -> range:
        """Brings what the next steps returned to the host in one transfer. Returns those steps."""
        steps = range(self.done, self.done + len(losses))
        self._losses[steps.start : steps.stop] = self.ranks.sum(torch.stack(losses)) / self.ranks.count
        self.done = steps.stop
        return steps

    @property
    def loss_curves(self) -> dict[str, Tensor]:
        """Each term at each step, NaN where it was not in use."""
        return dict(zip(self._loss_names, self._losses.T, strict=True))

    def state_dict(self) -> dict[str, Tensor]:
        state = {name: tensor for name, tensor in self.modules.state_dict().items() if not is_lazy(tensor)}
        state["step"] = torch.tensor(self.done)
        state |= {f"loss.{name}": curve for name, curve in self.loss_curves.items()}
        for name, parameter in self.parameters.items():
            state |= {
                f"optimizer.{name}.{key}": value for key, value in self.optimizer.state.get(parameter, {}).items()
            }
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, module in self.modules.items():
            unbuilt = {
                key for key, tensor in module.state_dict().items() if is_lazy(tensor)
            }  # in a term not yet called
            missing, unexpected = module.load_state_dict(under(name, state), strict=False)
            if differing := [*unexpected, *(key for key in missing if key not in unbuilt)]:
                raise ValueError(f"the models differ in {some(differing)}")
        for name, curve in under("loss", state).items():
            self.loss_curves[name].copy_(curve)
        for name, parameter in self.parameters.items():
            for key, value in under(f"optimizer.{name}", state).items():
                # The fused kernel needs each moment laid out as its parameter is.
                moment = value.to(self.device) if key == "step" else torch.empty_like(parameter).copy_(value)
                self.optimizer.state[parameter][key] = moment
        self.done = int(state["step"])
