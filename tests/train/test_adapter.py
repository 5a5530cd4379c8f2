import json
import pickle
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from pdavi_fast.errors import InputError
from pdavi_fast.method import AdaptationModel, Settings, Verdict
from pdavi_fast.storage.formats import read_tensors
from pdavi_fast.train import feeds
from pdavi_fast.train.adapter import PartialAdapter
from tests.train.samples import NAMES, PRESENT, blobs, shifted

TASK = blobs()
COLUMNS = [f"f{index}" for index in range(TASK.source.shape[1])]


def fit(source=TASK.source, labels=TASK.labels, target=TASK.target, **options):
    return PartialAdapter(**{"steps": 24} | options).fit(source, labels, target)


@pytest.fixture(scope="module")
def expected():
    return fit().predict_proba(TASK.target)


@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_it_learns_and_finds_the_present_classes(device, bfloat16):
    source, labels, target, truth = shifted()
    model = fit(source, labels, target, steps=200, device=device, bfloat16=bfloat16)
    assert np.mean(model.predict(target, source_only=True) == truth) < 0.85
    assert model.score(target, truth) > 0.97
    assert list(model.classes_[model.present_]) == list(NAMES[:PRESENT])
    assert model.class_weights_[:PRESENT].min() > model.class_weights_[PRESENT:].max()


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: x.astype(np.float64),
        np.asfortranarray,
        np.ndarray.tolist,
        pd.DataFrame,
        lambda x: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(x)), 7, shuffle=True),
    ],
    ids=["tensor", "float64", "fortran", "list", "frame", "loader"],
)
def test_every_container_gives_the_same_bits(expected, convert):
    model = fit(convert(TASK.source), pd.Series(TASK.labels), convert(TASK.target))
    assert np.array_equal(model.predict_proba(convert(TASK.target)), expected)


def test_frames_are_matched_by_column_name(expected):
    source, target = (pd.DataFrame(x, columns=COLUMNS) for x in (TASK.source, TASK.target))
    model = fit(source, TASK.labels, target[COLUMNS[::-1]])
    assert list(model.feature_names_in_) == COLUMNS
    assert np.array_equal(model.predict_proba(target[sorted(COLUMNS)]), expected)


@pytest.mark.parametrize("classes", [[1, 2, 5, 10, 40, 41], ["007", "7", "NA", "nan", "é", "=1"]])
def test_labels_keep_their_type_through_save_and_load(tmp_path, classes):
    model = fit(labels=np.resize(classes, len(TASK.source)))
    model.save(tmp_path / "model")
    loaded = PartialAdapter.load(tmp_path / "model")
    assert loaded.classes_.tolist() == sorted(classes)
    assert loaded.predict(TASK.target).tolist() == model.predict(TASK.target).tolist()
    assert np.array_equal(loaded.predict_proba(TASK.target), model.predict_proba(TASK.target))
    assert np.array_equal(loaded.class_weights_, model.class_weights_)
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["model.json", "model.safetensors"]


def test_a_model_from_a_later_format_or_with_a_flipped_bit_is_refused(tmp_path):
    fit().save(tmp_path)
    weights = bytearray((tmp_path / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (tmp_path / "model.safetensors").write_bytes(weights)
    with pytest.raises(InputError, match=r"model\.safetensors: is damaged"):
        PartialAdapter.load(tmp_path)
    (tmp_path / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"model\.json: has format version 99"):
        PartialAdapter.load(tmp_path)


def test_a_saved_model_holds_only_what_prediction_needs(tmp_path):
    for rows in (180, 1800):
        fit(*blobs(rows)[:3], steps=5).save(tmp_path / str(rows))
    small, large = (read_tensors(tmp_path / rows / "model.safetensors")[0] for rows in ("180", "1800"))
    assert {name: x.shape for name, x in small.items()} == {name: x.shape for name, x in large.items()}
    assert {name.split(".")[1] for name in small} == {
        "feature_map",
        "chosen",
        "confidences",
        "source_only",
        "class_weights",
        "medians",
    }


def test_scikit_learn_conventions(expected):
    model = PartialAdapter(steps=24)
    with pytest.raises(NotFittedError):
        model.predict(TASK.target)
    fitted = clone(model).fit(TASK.source, TASK.labels, TASK.target)
    assert fitted.get_params() == model.get_params()
    assert np.array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(TASK.target), expected)
    options = {"cv": 2, "params": {"target_features": TASK.target}}
    assert cross_val_score(model.set_params(steps=100), TASK.source, TASK.labels, **options).min() > 0.4


def test_the_seed_alone_decides_and_the_global_generator_is_untouched(expected):
    state = torch.manual_seed(123).get_state()
    with torch.no_grad():
        assert np.array_equal(fit().predict_proba(TASK.target), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not np.array_equal(fit(seed=1).predict_proba(TASK.target), expected)


def test_a_memory_map_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(feeds, "RESIDENT_BYTES", 0)
    monkeypatch.setattr("pdavi_fast.data.chunks.CHUNK_ROWS", 512)
    monkeypatch.setattr("pdavi_fast.data.domain.CHUNK_VALUES", 1 << 16)
    task = blobs(rows=20_000, width=128)
    np.save(tmp_path / "rows.npy", task.source)
    rows, labels = np.load(tmp_path / "rows.npy", mmap_mode="r"), np.arange(20_000) % len(NAMES)
    fit(steps=2)  # so that lazy imports are not counted
    tracemalloc.start()
    fit(rows, labels, rows, steps=3).predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": TASK.target[:, 1:]}, "target_features: has 11 features a row, but source_features has 12"),
        ({"target": TASK.target * np.nan}, "target_features: row 1, feature 1 is empty or NaN"),
        ({"labels": TASK.labels[1:]}, "180 rows but 179 labels"),
        ({"labels": ["a"] * 180}, "only one class"),
        ({"labels": [None, *TASK.labels[1:]]}, "label of row 1 is empty"),
        ({"labels": TASK.source[:, 0]}, "continuous"),
        ({"settings": "fast"}, "preset 'fast' is unknown"),
        ({"device": "cuda:99"}, "cuda:99 cannot be used"),
        ({"fine_tune": True}, "needs images and a backbone"),
        ({"settings": Settings(learning_rate=1e6)}, "training diverged"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)


def test_the_caller_is_told_when_adaptation_is_not_trusted(monkeypatch, caplog):
    monkeypatch.setattr(AdaptationModel, "verdict", Verdict(False, 0, "The clusters blurred."))
    assert not fit().verdict_.trusted
    assert "not trusted" in caplog.text
    assert "The clusters blurred." in caplog.text


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), default_float64])
def test_the_callers_torch_modes_change_nothing(mode, tmp_path):
    backbone = torch.nn.Linear(12, 12)

    def probabilities():
        PartialAdapter(steps=12, backbone=backbone).fit(*blobs()[:3]).save(tmp_path)
        return PartialAdapter.load(tmp_path, backbone=backbone).predict_proba(blobs().target)

    expected = probabilities()
    with mode():
        assert np.array_equal(probabilities(), expected)


def test_numpy_parameters_and_nullable_labels(tmp_path):
    source, labels, target, _ = blobs()
    numbers = pd.Series(np.unique(labels, return_inverse=True)[1] + 2**60, dtype="Int64")
    PartialAdapter(np.int64(1), steps=np.int64(12)).fit(source, numbers, target).save(tmp_path)
    assert PartialAdapter.load(tmp_path).classes_.tolist() == sorted(set(numbers))


@pytest.mark.parametrize("options", [{"seed": None}, {"seed": 1.5}, {"settings": {"steps": 3}}])
def test_a_parameter_of_the_wrong_type_is_named(options):
    with pytest.raises(ValueError, match=r"seed|preset"):
        PartialAdapter(**options).fit(*blobs()[:3])


def test_dates_are_refused_as_labels():
    source, _, target, _ = blobs()
    with pytest.raises(ValueError, match="source_labels"):
        PartialAdapter().fit(source, np.datetime64("2020-01-01") + np.arange(len(source)) % 2, target)


def test_a_row_that_overflows_gets_no_label():
    source, labels, target, _ = blobs()
    model = PartialAdapter(steps=12).fit(source, labels, target)
    target[4] = np.finfo(np.float32).min  # a common mark for a missing value
    with pytest.raises(ValueError, match="row 5 has values too large"):
        model.predict(target)
