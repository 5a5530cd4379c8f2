"""The options that say how inputs are read."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.train.samples import blobs

TASK = blobs()
pytestmark = pytest.mark.usefixtures("no_report")


def predictions(path="run/predictions.csv"):
    return pd.read_csv(path, dtype=str)


@pytest.fixture
def clean(cli):
    cli("train source.npz target.npz --out clean --steps 24")
    return predictions("clean/predictions.csv")


def test_one_stacked_file(cli, clean):
    np.savez("all.npz", features=np.concatenate([TASK.source, TASK.target]), labels=[*TASK.labels, *["-1"] * 90])
    np.save("truth.npy", TASK.target_labels)
    result = cli("train all.npz --target-labels truth.npy --out run --steps 24")
    assert "took 90 rows labelled -1" in result.out + result.err
    assert predictions().equals(clean.assign(id=list(map(str, range(180, 270)))))
    assert len({json.loads(Path(run, "metrics.json").read_text())["target_accuracy"] for run in ("run", "clean")}) == 1


def test_tables_with_no_header_in_a_named_encoding(cli, clean):
    options = {"header": False, "index": False, "encoding": "utf-16"}
    pd.DataFrame(TASK.source).assign(label=TASK.labels).to_csv("s.csv", **options)
    pd.DataFrame(TASK.target).to_csv("t.csv", **options)
    assert "--encoding" in cli("train s.csv t.csv --out run --label-column -1", ok=False).error
    cli("train s.csv t.csv --out run --steps 24 --label-column -1 --encoding utf-16")
    assert predictions().equals(clean)
    assert "Accuracy" in cli("predict run s.csv --out p.csv --encoding utf-16").out


def test_labels_come_back_as_given_and_match_another_spelling(cli):
    classes, codes = np.unique(TASK.labels, return_inverse=True)
    pd.DataFrame(TASK.source).assign(label=codes.astype(float)).to_csv("s.csv")
    truth = np.where(np.arange(90) < 9, -1, classes.searchsorted(TASK.target_labels))
    np.savetxt("truth.txt", truth)
    cli("train s.csv target.npz --target-labels truth.txt --target-classes 0,1.0,2 --out run --steps 100")
    assert (set(predictions()["label"]), len(predictions())) == ({"0.0", "1.0", "2.0"}, 81)
    assert json.loads(Path("run/metrics.json").read_text())["target_accuracy"] > 95


def test_a_label_left_among_the_features_is_refused(cli):
    codes = np.unique(TASK.labels, return_inverse=True)[1]
    np.savetxt("s.csv", np.column_stack([TASK.source, codes]), delimiter=",")
    np.savetxt("y.txt", codes)
    error = cli("train s.csv s.csv --source-labels y.txt --out run", ok=False).error
    assert "s.csv: feature 13 equals the label" in error
