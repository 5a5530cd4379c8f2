import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.train.samples import NAMES, PRESENT, blobs, mark_slow_except, shifted, write_task

pytestmark = pytest.mark.usefixtures("no_report")

TASK = blobs()
TRAIN = "train source.npz target.npz --out run --steps 24"


def rows(path="run/predictions.csv"):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def metrics():
    return json.loads(Path("run/metrics.json").read_text())


def test_a_run_reports_what_it_wrote_and_predict_agrees(cli):
    write_task(Path(), task := shifted())
    result = cli(TRAIN, "--steps", 200, "--tensorboard")
    accuracy = 100 * np.mean([row["label"] for row in rows()] == task.target_labels)
    assert metrics()["source_only_accuracy"] < 85 < 97 < accuracy
    assert [row["id"] for row in rows()] == [str(index) for index in range(len(task.target))]
    assert list(rows()[0]) == ["id", "label", "confidence"]
    assert metrics()["target_accuracy"] == pytest.approx(accuracy)
    assert list(metrics()["class_weights"]) == list(NAMES)
    assert metrics()["present_classes"] == list(NAMES[:PRESENT])
    assert f"{accuracy:.1f}% (source only: {metrics()['source_only_accuracy']:.1f}%)" in result.out
    assert f"({metrics()['backend']} back end)" in result.out
    assert "\r" not in result.err  # no progress bar without a terminal
    assert len(EventAccumulator("run/tensorboard").Reload().Scalars("total")) == 200
    cli("predict run target.npz --out again.csv")
    assert Path("again.csv").read_bytes() == Path("run/predictions.csv").read_bytes()


def test_every_format_gives_the_same_predictions(cli):
    cli(TRAIN)
    frames = {}
    for name, features, labels in [("s", TASK.source, TASK.labels), ("t", TASK.target, TASK.target_labels)]:
        frames[name] = pd.DataFrame(features).add_prefix("f").assign(Label=labels)
        np.save(f"{name}.npy", features)
        np.save(f"{name}.labels.npy", labels)
        scipy.io.savemat(f"{name}.mat", {"fts": features, "labels": labels})
        frames[name].to_parquet(f"{name}.parquet")
    frames["s"].to_csv("s.csv", sep=";", decimal=",", encoding="utf-8-sig")
    frames["t"].iloc[:, ::-1].to_csv("t.tsv", sep="\t", index=False)
    for pair in ("s.csv t.tsv", "s.npy t.mat", "s.mat t.npy", "s.parquet t.tsv"):
        cli(f"train {pair} --out other --steps 24 --overwrite")
        assert rows("other/predictions.csv") == rows(), pair


@pytest.mark.parametrize("labels", [{}, {"labels": TASK.target_labels[::-1]}, {"labels": np.arange(90)}])
def test_target_labels_change_nothing_but_the_accuracy(cli, labels):
    cli(TRAIN)
    expected = Path("run/model.safetensors").stat().st_size, rows()
    np.savez("target.npz", features=TASK.target, **labels)
    cli(TRAIN, "--overwrite")
    assert (Path("run/model.safetensors").stat().st_size, rows()) == expected
    assert ("target_accuracy" in metrics()) == (bool(labels) and labels["labels"].dtype.kind == "U")


def test_classes_are_matched_by_name_and_can_be_picked(cli):
    names = NAMES[:PRESENT][::-1]
    np.savez("target.npz", features=TASK.target, labels=2 - np.arange(90) % PRESENT, class_names=names)
    cli(TRAIN, "--steps", 200, "--target-classes", "ant, cat")
    assert [int(row["id"]) for row in rows()] == [index for index in range(90) if index % PRESENT != 1]
    assert metrics()["target_accuracy"] > 90


RECORDED_OPTIONS = [
    "--source-only",
    "--preset literal",
    "--preset cdan",
    "--mmd-weight 1",
    "--bfloat16",
    "--seed 1",
    "--steps 25",
    "--batch-size 16",
    "--learning-rate 0.01",
]


@pytest.mark.parametrize("option", mark_slow_except(RECORDED_OPTIONS, "--preset cdan", "--learning-rate 0.01"))
def test_an_option_has_an_effect_and_the_run_can_be_repeated(cli, option):
    write_task(Path(), shifted())
    cli(f"{TRAIN} {option}")
    cli("train --like run --out repeat")
    cli(TRAIN, "--out", "plain")
    assert rows("repeat/predictions.csv") == rows()
    assert rows("plain/predictions.csv") != rows()


def test_nothing_is_overwritten_unasked(cli):
    cli(TRAIN)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "--resume, --overwrite" in cli(TRAIN, "--seed", 1, ok=False).error
    assert "--overwrite" in cli("predict run source.npz --out run/predictions.csv", ok=False).error
    assert "is an input" in cli("predict run target.npz --out target.npz", ok=False).error
    assert "no class" in cli(TRAIN, "--overwrite", "--target-classes", "yak", ok=False).error
    assert {path: path.read_bytes() for path in before} == before
    Path("run/notes.txt").write_text("mine")
    cli(TRAIN, "--seed", 1, "--overwrite")
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train gone.npz target.npz --out run", "gone.npz: no such file"),
        ("train source.npz narrow.npz --out run", "narrow.npz: has 5 features a row, but source.npz has 12"),
        ("train source.npz nan.npz --out run", "nan.npz: row 1, feature 1 is empty or NaN"),
        ("train one.npz target.npz --out run", "one.npz: has only one class, 'ant'"),
        ("train narrow.npz narrow.npz --out run", "narrow.npz: the source has no labels"),
        (f"{TRAIN} --target-classes ant,caat", "target.npz: has no class 'caat'; did you mean 'cat'?"),
        (f"{TRAIN} --steps 0", "--steps: must be at least 1"),
        (f"{TRAIN} --preset fast", "preset 'fast' is unknown"),
        (f"{TRAIN} --out source.npz", "source.npz: is a file"),
        ("train source.npz --out run", "give a SOURCE and a TARGET"),
        ("predict run target.npz --out p.csv", "run: holds no trained model"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_no_run(cli, line, message):
    np.savez("narrow.npz", features=TASK.target[:, :5])
    np.savez("nan.npz", features=TASK.target * np.nan)
    np.savez("one.npz", features=TASK.source, labels=["ant"] * len(TASK.source))
    assert message in cli(line, ok=False).error
    assert not Path("run").exists()


def test_a_partial_target_counts_its_labels_as_the_source_does(cli):
    for name, features, labels in [("source", TASK.source, TASK.labels), ("target", TASK.target, TASK.target_labels)]:
        np.savez(f"{name}.npz", features=features, labels=1 + np.searchsorted(NAMES, labels), class_names=NAMES)
    cli(TRAIN)
    assert metrics()["target_accuracy"] > 90
    assert f"{metrics()['target_accuracy']:.1f}%" in cli("predict run target.npz --out again.csv").out


@pytest.mark.parametrize("preset", ["literal", "pada"])
def test_a_preset_keeps_a_recorded_runs_other_settings(cli, preset):
    cli(TRAIN, "--preset", preset)
    cli("train --like run --out baseline --source-only")
    cli("train --out baseline --resume --source-only")
    cli(TRAIN, "--out", "direct", "--source-only")
    assert Path("baseline/model.json").read_text() == Path("direct/model.json").read_text()


@pytest.mark.parametrize(("preset", "judges"), [("pada", True), ("dann", False)])
def test_only_a_preset_that_weighs_classes_says_which_it_found(cli, preset, judges):
    assert ("Found" in cli(TRAIN, "--preset", preset).out) == judges


def test_options_may_stand_between_source_and_target(cli):
    cli("train source.npz --steps 24 target.npz --out run")
    assert len(rows()) == len(TASK.target)


def test_a_mistyped_label_column_is_named(cli):
    pd.DataFrame({"class": [1, 2], "a": [0.5, 1.5]}).to_csv("s.csv", index=False)
    assert "no column named 'clas'" in cli("train s.csv s.csv --out run --label-column clas", ok=False).error


def test_running_out_of_memory_gives_one_line(cli):
    assert "out of memory" in cli(TRAIN, "--batch-size", 10**17, ok=False).error


def without(modules, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); import pdavi_fast.__main__"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_help_needs_no_torch():
    result = without(["torch", "numpy"], "train", "--help")
    assert result.returncode == 0
    assert "--target-classes" in result.stdout


def test_without_the_extras_info_works_and_train_names_the_extra():
    absent = ["pandas", "sklearn", "tqdm", "safetensors", "timm"]
    info, train = without(absent, "info"), without(absent, *TRAIN.split())
    assert (info.returncode, train.returncode) == (0, 1)
    assert "not installed: lacks timm" in info.stdout
    assert train.stderr.splitlines()[-1].endswith("pip install '.[train]'")


def test_demo_trains_and_prints_timings_on_stub_data(cli, monkeypatch):
    for loader in ("mnist_digits", "uci_digits"):
        monkeypatch.setattr(f"pdavi_fast.cli.demo.{loader}", lambda: (TASK.source, NAMES.searchsorted(TASK.labels)))
    monkeypatch.setattr("pdavi_fast.cli.demo.compare_with_torch", lambda: [("mmd", "36 x 256", 1.0, 2.5)])
    assert cli("demo --out run").out.rstrip().endswith("2.5x")
    assert metrics()["target_accuracy"] == 100


@pytest.mark.slow
def test_demo(cli):
    result = cli("demo --out run")
    assert metrics()["target_accuracy"] > max(85, metrics()["source_only_accuracy"] + 5)
    assert result.out.rstrip().endswith("x")  # the last kernel's speed-up
