"""What the loop calls besides the method, and the two callbacks that every fit has."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch.nn.utils import get_total_norm

from pdavi_fast.errors import InputError
from pdavi_fast.method.objective import TOTAL
from pdavi_fast.progress import progress
from pdavi_fast.train.training import Training

DIVERGED = 1000  # times the first loss


class Callback:
    """Every rank calls each hook, in the order of the callbacks."""

    def restore(self, training: Training) -> None:
        """Before anything else: the moment to load a checkpoint."""

    def attached(self, training: Training) -> AbstractContextManager[None]:
        """Entered before the first step, and left after the last or on an error."""
        return nullcontext()

    def on_check(self, training: Training, steps: range) -> None:
        """Every few steps, once the losses of `steps` are in `training.loss_curves`. An exception ends the run."""


class DivergedError(InputError):
    """The loss has left the range in which training can recover."""


class DivergenceCheck(Callback):
    def on_check(self, training: Training, steps: range) -> None:
        total, warmup = training.loss_curves[TOTAL].numpy(), training.model.warmup
        for step in steps:
            # Terms join in after the warm-up, at any size.
            first = max(1.0, abs(total[0]), abs(total[warmup]) if step >= warmup else 0)
            if not abs(total[step]) < DIVERGED * first:
                raise _diverged(training, f"the loss reached {total[step]:.3g} at step {step + 1}")
        if not get_total_norm(list(training.optimizer.state)).isfinite():  # of the parameters that have had a step
            raise _diverged(training, f"weights are not finite after step {steps.stop}")


def _diverged(training: Training, sign: str) -> DivergedError:
    rate = training.model.settings.learning_rate
    return DivergedError(f"training diverged: {sign}; try a learning rate below {rate:g}")


class ProgressBar(Callback):
    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        with progress(None, "Training", initial=training.done, total=training.model.steps, unit="step") as self._bar:
            yield

    def on_check(self, training: Training, steps: range) -> None:
        self._bar.set_postfix_str(f"loss {training.loss_curves[TOTAL][steps[-1]]:.3f}", refresh=False)
        self._bar.update(len(steps))
