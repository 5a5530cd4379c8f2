"""Looking at a run's folder, and acting in the middle of its training."""

import signal
from pathlib import Path

import pytest

from pdavi_fast.method import AdaptationModel


def results(run):
    return [Path(run, name).read_bytes() for name in ("predictions.csv", "metrics.json", "model.json")]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def at_step(patch, when, action):
    original = AdaptationModel.after_step

    def after_step(model, step):
        original(model, step)
        if step == when:
            action(model)

    patch.setattr(AdaptationModel, "after_step", after_step)


def stop_at(cli, line, step):
    """Ctrl-C."""
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, step, lambda _: signal.raise_signal(signal.SIGINT))
        result = cli(line, "--checkpoint-every", 1000, ok=False)
    assert result.code == 130
    assert "checkpoint saved" in result.err


def spoil(model):
    for parameter in model.parameters():
        parameter.data.fill_(float("nan"))
