"""Training on real CUDA graphs."""

import logging

import pytest
import torch
from torch import nn

from pdavi_fast import PartialAdapter, Settings
from pdavi_fast.train import feeds, replay
from tests.train.samples import assert_same_fit, fit_in_two_parts, shifted
from tests.train.terms import NOT_REPLAYABLE, REPLAYABLE, size

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

TASK = shifted()
OPTIONS = {
    "default": dict,
    "mmd": lambda: {"settings": Settings(mmd_weight=1.0)},
    "bfloat16": lambda: {"bfloat16": True},
    "fine-tuning": lambda: {"backbone": nn.Linear(64, 64), "fine_tune": True},
    **{name: lambda make=make: {"terms": {"own": make()}} for name, make in REPLAYABLE.items()},
}
EAGER_TERMS = NOT_REPLAYABLE | {"host_draw": lambda: lambda step: size(step) * torch.rand(())}


def adapter(options):
    torch.manual_seed(0)
    return PartialAdapter(steps=60, device="cuda", **options())


def graphs_of_a_fit_that_equals_the_eager_one(options, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "pdavi_fast")
    replayed = adapter(options).fit(*TASK[:3])
    monkeypatch.setattr(replay, "can_capture", lambda _: False)
    assert_same_fit(replayed, adapter(options).fit(*TASK[:3]))
    return caplog.text.count("replay a CUDA graph")


@pytest.mark.parametrize("name", OPTIONS)
def test_both_phases_are_captured(name, caplog, monkeypatch):
    assert graphs_of_a_fit_that_equals_the_eager_one(OPTIONS[name], caplog, monkeypatch) == 2


def test_rows_from_the_host_are_copied_into_the_graph(caplog, monkeypatch):
    monkeypatch.setattr(feeds, "RESIDENT_SHARE", 1 << 60)
    assert graphs_of_a_fit_that_equals_the_eager_one(dict, caplog, monkeypatch) == 2


@pytest.mark.parametrize("name", EAGER_TERMS)
def test_a_term_that_cannot_be_replayed_runs_eagerly(name, caplog, monkeypatch):
    def options():
        return {"terms": {"own": EAGER_TERMS[name]()}}

    assert graphs_of_a_fit_that_equals_the_eager_one(options, caplog, monkeypatch) == 1


def test_training_goes_on_after_a_capture_has_failed(caplog, monkeypatch):
    def only_fails_in_a_capture(step):
        if torch.cuda.is_current_stream_capturing():
            step.progress.item()
        return size(step)

    def options():
        return {"terms": {"own": only_fails_in_a_capture}}

    assert graphs_of_a_fit_that_equals_the_eager_one(options, caplog, monkeypatch) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.parametrize("name", ["default", "fine-tuning", "Dann"])
@pytest.mark.parametrize("step", [1, 30])
def test_resuming_gives_the_same_bits(tmp_path, name, step):
    resumed = fit_in_two_parts(adapter(OPTIONS[name]), TASK, tmp_path, step)
    assert_same_fit(resumed, adapter(OPTIONS[name]).fit(*TASK[:3]))


def test_the_callers_generator_is_left_as_it_was():
    model = adapter(dict)
    state = torch.cuda.get_rng_state()
    model.fit(*TASK[:3])
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_another_gpu_than_the_current(caplog):
    caplog.set_level(logging.DEBUG, "pdavi_fast")
    assert PartialAdapter(device="cuda:1").fit(*TASK[:3]).score(*TASK[2:]) > 0.97
    assert caplog.text.count("replay a CUDA graph") == 2
