"""What `fit` and `predict` take."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import nn
from torch.utils import data

from pdavi_fast import InputError, PartialAdapter, ReadOptions, Settings
from pdavi_fast.data.loaders import loader_positions
from tests.train.samples import NAMES, blobs

TASK = blobs()
CODES = NAMES.searchsorted(TASK.labels)
COLUMNS = [f"f{index}" for index in range(TASK.source.shape[1])]
SOURCE, TARGET = (pd.DataFrame(x, columns=COLUMNS) for x in (TASK.source, TASK.target))
STACKED = np.concatenate([TASK.source, TASK.target]), np.concatenate([CODES, np.full(len(TASK.target), -1)])


def fit(source=TASK.source, labels=CODES, target=TASK.target, **options):
    return PartialAdapter(**{"steps": 24} | options).fit(source, labels, target)


@pytest.fixture(scope="module")
def expected():
    return fit().predict_proba(TASK.target)


@pytest.mark.slow
def test_scikit_learns_checks():
    check_estimator(PartialAdapter(steps=24))


def test_the_released_names_of_fits_arguments(expected):
    model = PartialAdapter(steps=24).fit(source_features=SOURCE, source_labels=CODES, target_features=TARGET)
    assert np.array_equal(model.predict_proba(TARGET), expected)


@pytest.mark.parametrize("names", [np.append(np.arange(6), -1), np.array([*NAMES, -1], object), np.append(NAMES, "-1")])
def test_rows_labelled_minus_one_are_the_target(expected, names):
    model = fit(STACKED[0], names[STACKED[1]], None)
    assert (model.classes_.tolist(), model.notes_[0]) == (
        names[:-1].tolist(),
        "source_features: took 90 rows labelled -1 for the target",
    )
    assert np.array_equal(model.predict_proba(TASK.target), expected)


def test_beside_another_target_they_are_left_out(expected):
    model = fit(*STACKED)
    assert "left out 90 rows" in model.notes_[0]
    assert np.array_equal(model.predict_proba(TASK.target), expected)


def test_minus_one_beside_one_alone_is_a_class():
    assert fit(labels=np.where(CODES < 3, -1, 1)).classes_.tolist() == [-1, 1]


def test_a_pipeline_scales_both_domains():
    pipeline = make_pipeline(StandardScaler(), PartialAdapter(steps=100)).fit(1000 * STACKED[0], STACKED[1])
    assert pipeline.score(1000 * TASK.target, NAMES.searchsorted(TASK.target_labels)) > 0.95
    assert pipeline[-1].present_.tolist() == [True] * 3 + [False] * 3


def test_a_stacked_loader_is_fine_tuned_as_two():
    def tuned(*samples):
        torch.manual_seed(0)
        return fit(*samples, backbone=nn.Linear(12, 12), fine_tune=True).predict_proba(TASK.target)

    stacked = data.TensorDataset(torch.tensor(STACKED[0], dtype=torch.float64), torch.tensor(STACKED[1]))
    np.testing.assert_allclose(tuned(stacked, None, None), tuned(), atol=1e-4)


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


CONTAINERS = {
    "csr": scipy.sparse.csr_matrix,
    "coo": scipy.sparse.coo_array,
    "sparse tensor": lambda x: torch.tensor(x).to_sparse(),
    "sparse frame": lambda x: pd.DataFrame(x).astype(pd.SparseDtype("float32", 0)),
    "matrix": lambda x: scipy.sparse.csr_matrix(x).todense(),
    "column of arrays": lambda x: pd.Series(list(x)),
    "polars' column of lists": lambda x: pl.Series(x.tolist(), dtype=pl.List(pl.Float32)),
    "arrow's column of lists": lambda x: pa.array(list(x)),
    "tensors with gradients": lambda x: list(torch.tensor(x, requires_grad=True)),
    "shuffled whole batches": lambda x: data.DataLoader(
        torch.tensor(x), None, sampler=data.BatchSampler(data.RandomSampler(x), 7, True)
    ),
    "stream that drops its last batch": lambda x: data.DataLoader(Stream(x), 7, drop_last=True),
    "records": lambda x: pd.DataFrame(x, columns=COLUMNS).to_records(index=False),
    "lazy frame": lambda x: pl.LazyFrame(x, schema=COLUMNS),
    "arrow stream": lambda x: pa.table(list(x.T), COLUMNS).to_reader(),
    "pooled": lambda x: x[..., None],
    "float64 data set": lambda x: data.TensorDataset(torch.tensor(x, dtype=torch.float64)),
    "nullable": lambda x: pd.DataFrame(x, columns=COLUMNS, dtype="Float64"),
}


@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_gives_the_same_bits(expected, convert):
    model = fit(convert(TASK.source), CODES, convert(TASK.target))
    assert np.array_equal(model.predict_proba(convert(TASK.target)), expected)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table, pd.DataFrame])
def test_any_frame_is_read_as_a_file_would_be(expected, convert):
    source, target = SOURCE.assign(CustomerID=CODES * 7, label=CODES), TARGET[COLUMNS[::-1]].assign(remarks="fine")
    model = fit(convert(source), None, convert(target))
    assert (model.classes_.tolist(), list(model.feature_names_in_)) == (list(range(6)), COLUMNS)
    assert np.array_equal(model.predict_proba(convert(target)), expected)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.eye(6)[CODES], range(6)),
        (torch.eye(6)[CODES], range(6)),
        (pd.get_dummies(TASK.labels), NAMES),
        (pl.from_pandas(pd.get_dummies(TASK.labels)), NAMES),
    ],
)
def test_one_hot_labels(expected, labels, classes):
    model = fit(labels=labels)
    assert model.classes_.tolist() == list(classes)
    assert np.array_equal(model.predict_proba(TASK.target), expected)


def test_a_module_reads_a_frame_in_the_sources_order(tmp_path, expected):
    fit(SOURCE, CODES, pa.table(TARGET[COLUMNS[::-1]]), backbone=nn.Identity()).save(tmp_path)
    model = PartialAdapter.load(tmp_path, backbone=nn.Identity())
    assert np.array_equal(model.predict_proba(pl.from_pandas(TARGET[sorted(COLUMNS)])), expected)


@pytest.mark.parametrize(
    ("convert", "backbone"),
    [(pd.DataFrame, None), (pd.DataFrame, nn.Identity()), (CONTAINERS["sparse frame"], None)],
)
def test_numbered_columns_in_another_order_are_matched_by_number(tmp_path, expected, convert, backbone):
    target = convert(TASK.target).iloc[:, ::-1]
    fit(convert(TASK.source), CODES, target, backbone=backbone).save(tmp_path)
    model = PartialAdapter.load(tmp_path, backbone=backbone)
    for rows in (target, target.rename(columns=str), model.features(target), TASK.target):
        assert np.array_equal(model.predict_proba(rows), expected)


@pytest.mark.parametrize("numbers", [range(12, 0, -1), [*range(6)] * 2])
def test_other_numbers_leave_columns_in_their_places(expected, numbers):
    target = pd.DataFrame(TASK.target, columns=numbers)
    assert np.array_equal(fit(pd.DataFrame(TASK.source), CODES, target).predict_proba(target), expected)


def test_a_frames_total_is_not_trained_on_but_every_row_is_predicted(expected):
    source = pd.concat([SOURCE, SOURCE.sum().to_frame("Total").T])
    model = fit(source, np.append(CODES, CODES.sum()), TARGET)
    assert np.array_equal(model.predict_proba(TARGET), expected)
    assert (model.classes_.tolist(), len(model.predict(source))) == (list(range(6)), len(source))


def test_numpy_numbers_in_settings(tmp_path):
    settings = Settings(batch_size=np.int64(16), learning_rate=np.float32(2**-9), whiten=np.True_)
    fit(settings=settings).save(tmp_path)
    assert PartialAdapter.load(tmp_path).settings_ == Settings(steps=24, batch_size=16, learning_rate=2**-9)


def test_a_masked_value_is_not_read():
    with pytest.raises(InputError, match="empty or NaN"):
        fit(np.ma.masked_less(TASK.source, -3))


def test_files_are_read_with_options_that_a_saved_model_keeps(tmp_path, expected):
    SOURCE.assign(kind=CODES).to_csv(tmp_path / "s.csv", header=False, index=False)
    TARGET.assign(kind=0).to_csv(tmp_path / "t.csv", header=False, index=False)
    fit(tmp_path / "s.csv", None, tmp_path / "t.csv", read_options=ReadOptions(label_column=-1)).save(tmp_path / "m")
    assert np.array_equal(PartialAdapter.load(tmp_path / "m").predict_proba(tmp_path / "t.csv"), expected)


def test_empty_cells_take_the_sources_median_and_are_counted(tmp_path):
    source, target = SOURCE.copy(), TARGET.copy()
    source.loc[:2, "f1"] = target.loc[:1, "f4"] = np.nan
    model = fit(source, CODES, target)
    assert [note.split(" with")[0] for note in model.notes_[:2]] == [
        "source_features: filled 3 empty cells",
        "target_features: filled 2 empty cells",
    ]
    model.save(tmp_path)
    filled = [table.fillna(source.median()) for table in (source, target)]
    by_hand = fit(filled[0], CODES, filled[1]).predict_proba(filled[1])
    np.testing.assert_allclose(PartialAdapter.load(tmp_path).predict_proba(target), by_hand, atol=1e-4)
    assert target["f4"].isna().sum() == 2
    with pytest.raises(InputError, match="row 1, feature 5 is empty or NaN"):
        model.predict(target.to_numpy())


@pytest.mark.parametrize("as_text", [False, True])
def test_float64_keeps_its_digits_beside_a_large_offset(tmp_path, as_text):
    source, target = (table.astype(float) + 1e9 for table in (SOURCE, TARGET))
    if as_text:
        source.to_csv(source := tmp_path / "s.csv")
        target.to_csv(target := tmp_path / "t.csv")
    fit(source, TASK.labels, target, steps=100).save(tmp_path / "m")
    assert PartialAdapter.load(tmp_path / "m").score(target, TASK.target_labels) > 0.95


@pytest.mark.parametrize(
    ("source", "labels"),
    [
        (np.column_stack([TASK.source, CODES]), CODES),
        (scipy.sparse.csr_array(np.column_stack([TASK.source, CODES])), CODES),
        (np.column_stack([TASK.source, CODES]), CODES + 1),
        (SOURCE.assign(code=10 - CODES), TASK.labels),
    ],
)
def test_a_feature_that_equals_the_label_is_refused(source, labels):
    with pytest.raises(InputError, match=r"(feature 13|column 'code') equals the label"):
        fit(source, labels, source)


def test_classes_that_look_alike_are_noted():
    assert "'Ant', 'ant'" in fit(labels=["Ant", *TASK.labels[1:]]).notes_[0]


def test_text_is_sent_to_the_recipe():
    with pytest.raises(InputError, match="text must be embedded first"):
        fit(["a sentence"] * len(CODES))


class EveryThird(data.Sampler):
    def __iter__(self):
        return iter((3 * torch.randperm(60)[:40]).tolist())


@pytest.mark.parametrize(
    ("options", "positions"),
    [
        ({"batch_sampler": [[7, 5], [3]]}, [3, 5, 7]),
        ({"batch_sampler": data.BatchSampler(data.SubsetRandomSampler(range(100)), 32, True)}, range(100)),
        ({"sampler": EveryThird()}, range(0, 180, 3)),
        ({"sampler": data.WeightedRandomSampler([1] * 50 + [0] * 130, 10)}, range(50)),
        ({"shuffle": True, "batch_size": 32, "drop_last": True}, range(180)),
    ],
)
def test_a_loader_gives_only_what_its_sampler_can(options, positions):
    torch.manual_seed(0)
    loader = data.DataLoader(data.TensorDataset(torch.tensor(TASK.source), torch.tensor(CODES)), **options)
    assert list(loader_positions(loader)) == list(positions)
    assert len(PartialAdapter().embed_task(loader, None, TASK.target).source) == len(positions)


def test_a_frames_subtotal_is_not_trained_on_but_every_row_is_predicted(expected):
    rows = SOURCE.assign(label=TASK.labels)
    frame = pd.concat([rows[:50], SOURCE[:50].sum().to_frame().T.assign(label="Subtotal"), rows[50:]])
    model = fit(frame, None)
    assert np.array_equal(model.predict_proba(TASK.target), expected)
    assert len(model.predict(frame)) == len(frame)


@pytest.mark.parametrize("name", ["NA", "nan"])
def test_a_class_that_may_mean_no_label_is_noted(name):
    assert f"took {name!r} for a class" in fit(labels=np.where(CODES, CODES.astype(str), name)).notes_[0]


def test_a_loader_of_single_samples_is_refused():
    with pytest.raises(InputError, match=r"must have the shape \(samples, ...\), not \(12,\)"):
        fit(data.DataLoader(TASK.source, batch_size=None))


def test_a_stored_models_feature_may_be_named_label(tmp_path, expected):
    """0.1.0 took every column of a frame for a feature."""
    fit(SOURCE).save(tmp_path)
    (tmp_path / "model.json").write_text((tmp_path / "model.json").read_text().replace('"f0"', '"label"'))
    assert np.array_equal(PartialAdapter.load(tmp_path).predict_proba(TARGET.rename(columns={"f0": "label"})), expected)
