"""Capture and replay, on a stand-in for CUDA graphs. test_on_a_gpu.py has the same on real ones."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pdavi_fast import PartialAdapter, Settings
from pdavi_fast.modules import grl
from pdavi_fast.train import cuda_graphs, feeds
from pdavi_fast.train.python_state import PythonState
from pdavi_fast.train.training import Training
from tests.train.samples import (
    COLOURS,
    assert_same_fit,
    fit_in_two_parts,
    mark_slow_except,
    shifted,
    write_backbone,
    write_images,
)
from tests.train.simulated_gpu import recording, simulated_gpu
from tests.train.terms import NOT_REPLAYABLE, REPLAYABLE

TASK = shifted()
STEPS, WARMUP = 20, 4


@pytest.fixture(autouse=True)
def _warm_start_as_on_a_gpu(monkeypatch):
    """On a CPU an eager call works the coefficient out in Python, which rounds otherwise than a recorded one."""
    monkeypatch.setattr(grl, "is_traced", lambda _: True)


def adapter(**options):
    return PartialAdapter(**{"steps": STEPS, "device": "cpu"} | options)


def replayed_like_eager(options, data=TASK[:3]):
    """`options` makes the adapter's options anew for each fit. Returns the simulated GPU."""
    fits = []
    for on_gpu in (False, True):
        torch.manual_seed(0)
        with simulated_gpu() if on_gpu else torch.enable_grad() as gpu:
            fits.append(adapter(**options()).fit(*data))
    assert_same_fit(*fits)
    return gpu


@pytest.mark.parametrize(
    "options", [{}, {"settings": Settings(mmd_weight=1.0), "bfloat16": True}], ids=["plain", "all"]
)
def test_a_step_reads_nothing_back_and_is_the_same_calls_each_time(monkeypatch, options):
    step, signatures = Training.step, {}

    def recorded(training, phase, inputs):
        with recording() as recorder:
            losses = step(training, phase, inputs)
        signatures.setdefault(phase, []).append(recorder.signature())
        return losses

    monkeypatch.setattr(Training, "step", recorded)
    adapter(**options | {"steps": 15}).fit(*TASK[:3])
    # A phase's first step also makes the optimiser's state.
    assert [(len(steps), len(set(steps[1:]))) for steps in signatures.values()] == [(3, 1), (12, 1)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"settings": Settings(mmd_weight=1.0)},
        pytest.param({"bfloat16": True}, marks=pytest.mark.slow),
        pytest.param({"settings": "source-only"}, marks=pytest.mark.slow),
    ],
    ids=["default", "mmd", "bfloat16", "source-only"],
)
def test_every_step_is_replayed_and_gives_the_eager_bits(options):
    assert replayed_like_eager(lambda: options).replays == STEPS


def test_rows_that_do_not_fit_on_the_device_are_copied_into_the_graph(monkeypatch):
    monkeypatch.setattr(feeds, "RESIDENT_BYTES", 0)
    assert replayed_like_eager(dict).replays == STEPS


@pytest.mark.parametrize("name", mark_slow_except(REPLAYABLE, "function", "AverageInPlace"))
def test_a_term_without_python_state_is_replayed(name):
    assert replayed_like_eager(lambda: {"terms": {name: REPLAYABLE[name]()}}).replays == STEPS - 2


@pytest.mark.parametrize(
    "name", mark_slow_except(NOT_REPLAYABLE, "AverageReplaced", "counting_in_a_closure", "reading_a_value")
)
def test_a_term_that_a_graph_would_get_wrong_runs_eagerly(name, caplog):
    caplog.set_level(logging.INFO, "pdavi_fast")
    assert replayed_like_eager(lambda: {"terms": {name: NOT_REPLAYABLE[name]()}}).replays == WARMUP
    assert caplog.text.count("runs eagerly") == 1


def test_a_failed_capture_leaves_no_trace_and_repairs_the_generator():
    with simulated_gpu() as gpu:
        gpu.refuse_capture = True
        fallen_back = adapter().fit(*TASK[:3])
    assert_same_fit(fallen_back, adapter().fit(*TASK[:3]))
    assert gpu.replays == 0
    gpu.generator.graphsafe_set_state.assert_called_with(gpu.generator.clone_state())


def test_a_draw_from_the_hosts_generator_is_not_captured(monkeypatch):
    host_random_state = cuda_graphs.host_random_state
    with simulated_gpu(), monkeypatch.context() as patch:
        patch.setattr(cuda_graphs, "host_random_state", host_random_state)
        assert cuda_graphs.capture(lambda: torch.ones(1), torch.device("cpu"))() == 1
        with pytest.raises(RuntimeError, match="random numbers on the CPU"):
            cuda_graphs.capture(lambda: torch.rand(1), torch.device("cpu"))


def test_writing_to_a_tensor_on_the_host_is_python_state():
    counter = torch.zeros(())
    before = PythonState([counter])
    assert PythonState([counter]) == before
    counter += 1
    assert PythonState([counter]) != before


def test_a_timm_backbone_is_replayed(tmp_path, monkeypatch):
    monkeypatch.setenv("PDAVI_FAST_CACHE", str(tmp_path / "cache"))
    images = write_images(tmp_path / "images", list(COLOURS), 2)
    options = {"backbone": write_backbone(tmp_path / "net"), "fine_tune": True, "settings": Settings(batch_size=2)}
    assert replayed_like_eager(lambda: options | {"steps": 6}, (images, None, images)).replays == 4


def test_batches_that_change_shape_end_the_replay():
    def loader(*tensors):
        def collate(samples):
            rows, *labels = torch.utils.data.default_collate(samples)
            return rows[:, None].repeat(1, 1 + int(rows[0, 0] > rows[1, 0]), 1).mT, *labels

        return DataLoader(TensorDataset(*map(torch.tensor, tensors)), 2, collate_fn=collate)

    def options():
        return {"backbone": nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.BatchNorm1d(64)), "fine_tune": True}

    data = loader(TASK.source, np.unique(TASK.labels, return_inverse=True)[1]), None, loader(TASK.target)
    assert WARMUP < replayed_like_eager(options, data).replays < STEPS - 2


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (1, "Lazy"),
        (10, "Dann"),
        pytest.param(1, "Dann", marks=pytest.mark.slow),
        pytest.param(10, "Lazy", marks=pytest.mark.slow),
    ],
)
def test_a_replayed_run_resumes_to_the_same_bits(tmp_path, step, name):
    model = adapter(terms={name: REPLAYABLE[name]()})
    with simulated_gpu():
        resumed = fit_in_two_parts(model, TASK, tmp_path, step)
    assert_same_fit(resumed, adapter(terms=model.terms).fit(*TASK[:3]))
