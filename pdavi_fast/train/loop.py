"""The training loop. It knows the method only by its hooks."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch.optim.lr_scheduler import LambdaLR

from pdavi_fast.ranks import seed_torch
from pdavi_fast.train.callbacks import Callback
from pdavi_fast.train.replay import StepRunner
from pdavi_fast.train.training import Training


def train(training: Training, callbacks: Sequence[Callback]) -> None:
    model, feed = training.model, training.feed
    for callback in callbacks:
        callback.restore(training)
    training.prepare()
    scheduler = LambdaLR(training.optimizer, model.learning_rate_factor, last_epoch=training.done - 1)
    with ExitStack() as stack:
        for callback in callbacks:
            stack.enter_context(callback.attached(training))
        losses = []
        for phase in training.phases():
            run_step = StepRunner(training, phase)
            for step, inputs in zip(phase, feed.inputs(phase), strict=True):
                if step in model.refresh_steps:  # whatever a refresh draws is the same on every rank
                    seed_torch(feed.seed + step, training.device)
                model.before_step(step, feed.streams(step))
                losses.append(run_step(inputs, seed=feed.step_seed + step))
                # Cached casts last until the outermost autocast ends, which encloses the whole fit.
                torch.clear_autocast_cache()
                scheduler.step()
                model.after_step(step)
                done = step + 1
                if done % feed.steps_between_checks == 0 or done in model.refresh_steps or done == model.steps:
                    checked, losses = training.record(losses), []
                    for callback in callbacks:
                        callback.on_check(training, checked)
    training.optimizer.zero_grad()
    seed_torch(feed.seed + model.steps, training.device)
    model.finish(feed.streams(model.steps))
