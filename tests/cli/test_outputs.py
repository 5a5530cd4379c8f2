"""Who may replace a file, and what stands when a replacement fails."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

from pdavi_fast import PartialAdapter
from pdavi_fast.runs.predictions import Predictions
from pdavi_fast.storage.outputs import RUN_FILES, run_files
from tests.cli.runs import at_step, contents, results, spoil, stop_at
from tests.train.samples import COLOURS, shifted, write_backbone, write_images, write_task

TRAIN = "train source.npz target.npz --steps 24 --out run"
AGAIN = f"{TRAIN} --seed 1 --steps 22"
RELEASED = Path(__file__).parents[1] / "runs/format_1"
NAMES = [name for name in RUN_FILES if "/" not in name]
TENSORS = safetensors.numpy.save({"weight": np.ones(3)}, {"format": "pt"})


@pytest.fixture
def run(cli, no_report):
    cli(TRAIN)


def refused(cli, line):
    """The command's message, having seen that it changed nothing."""
    before = contents()
    error = cli(line, ok=False).error
    assert contents() == before
    return error


def put(name, content=b"mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    return Path(name)


def test_a_second_writer_is_refused_while_a_run_trains(cli, run, monkeypatch):
    model, errors = PartialAdapter.load("run"), []

    def intrude(_):
        lines = [f"{TRAIN} --out link --overwrite", "train --out new --resume"]
        for line in [*lines, "predict run target.npz --out new/predictions.csv --overwrite"]:
            errors.append(refused(cli, line))
        with pytest.raises(ValueError, match="another process is writing it"):
            model.save("new")

    Path("link").symlink_to("new")
    at_step(monkeypatch, 5, intrude)
    cli(TRAIN, "--out", "new")
    assert ["another process is writing it" in error for error in errors] == [True] * 3
    assert results("new") == results("run")
    assert not list(Path().rglob(".*"))


def test_a_second_predict_to_one_file_is_refused(cli, run, monkeypatch):
    write, errors = Predictions.write, []

    def intrude(*arguments):
        errors.append(cli("predict run source.npz --out p.csv --overwrite", ok=False).error)
        write(*arguments)

    monkeypatch.setattr(Predictions, "write", intrude)
    cli("predict run target.npz --out p.csv")
    assert errors[0].startswith("error: p.csv: another process is writing it")
    assert Path("p.csv").read_bytes() == Path("run/predictions.csv").read_bytes()


def test_overwrite_replaces_all_of_a_run_and_nothing_else(cli):
    cli(TRAIN, "--tensorboard")
    old = contents("run")
    with SummaryWriter("run/tensorboard", filename_suffix=".mine") as writer:
        writer.add_scalar("total", 1.0)
    for name in ("step-5000.pt", "step-5000.safetensors", "step-000000024.safetensors.bak", ".mine.partial"):
        put(f"run/checkpoints/{name}", TENSORS)
    shutil.copy("source.npz", "run")
    mine = {path: content for path, content in contents("run").items() if path not in old}
    assert set(run_files(Path("run"))) == set(old)
    cli("train run/source.npz target.npz --out run --seed 1 --steps 22 --overwrite")
    new = contents("run")
    assert {path: new.pop(path) for path in mine} == mine
    assert {path.name for path in new} == {*NAMES, "step-000000022.safetensors"}
    assert PartialAdapter.load("run").seed == 1


@pytest.mark.parametrize("name", [*NAMES, "checkpoints/step-000005000.safetensors"])
def test_a_foreign_file_with_a_runs_name_is_never_replaced(cli, name):
    content = {".json": b'{"format_version": 1}', ".safetensors": TENSORS}.get(Path(name).suffix)
    put(f"run/{name}", content or b"id,label,confidence\r\n0,ant,0.5\r\n")
    for option in ("", "--overwrite", "--resume"):
        assert f"run/{name}: is not as pdavi_fast writes it" in refused(cli, f"{TRAIN} {option}")


def test_a_file_that_appears_during_training_is_kept_and_so_is_the_run(cli, run):
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 5, lambda _: put("new/metrics.json"))
        assert "new/metrics.json: is not as" in cli(TRAIN, "--out", "new", ok=False).error
    assert Path("new/metrics.json").rename("mine.json").read_bytes() == b"mine"
    cli("train --out new --resume")
    assert results("new") == results("run")


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
def test_an_input_is_never_replaced(cli, run, link):
    def alias(name):
        if link is None:
            return f"run/../{name}"
        link(other := Path(f"alias-{Path(name).name}"), name)
        return other

    labels = alias("run/predictions.csv")
    assert "predictions.csv: is an input" in refused(cli, f"{TRAIN} --overwrite --target-labels {labels}")
    np.save("x.npy", np.load("target.npz")["features"])
    np.save("x_labels.npy", np.load("target.npz")["labels"])
    for name in ("x.npy", "x_labels.npy", "source.npz", "run/model.safetensors", "run/run.json"):
        assert "is an input" in refused(cli, f"predict run x.npy --overwrite --out {alias(name)}")


def test_images_and_the_backbone_are_inputs(cli, no_report, tmp_path):
    write_images(tmp_path / "a", list(COLOURS), 2)
    write_backbone(tmp_path / "net")
    put("list.txt", b"a/red/00.png red\n")
    assert "net/model.safetensors: is not as" in refused(cli, "train a a --backbone net --out net --overwrite")
    cli("train a a --backbone net --out run --steps 5")
    for line in ("a --out a/red/01.png", "list.txt --out a/red/00.png", "a --out net/model.safetensors"):
        assert "is an input" in refused(cli, f"predict run {line} --overwrite")
    for _ in range(2):  # an earlier output among the images is none of them
        cli("predict run a --out a/labels.csv")
        cli("embed a --backbone net --out a/features.npz")
    assert "was not written by this command" in refused(cli, "embed a --backbone net --out source.npz")
    np.savez("more.npz", **np.load("a/features.npz"), mine=[1])
    assert "was not written by this command" in refused(cli, "embed a --backbone net --out more.npz")


def test_predict_replaces_its_own_output_and_another_file_only_when_asked(cli, run):
    ids = [f'=a,"b"\r\n{row}' for row in range(90)]
    np.savez("odd.npz", features=np.load("target.npz")["features"], ids=ids)
    shutil.copy(RELEASED / "literal.csv", "p.csv")
    for _ in range(2):
        cli("predict run odd.npz --out p.csv")
    ours = Path("run/predictions.csv").read_bytes()
    resaved = pd.read_csv("run/predictions.csv").to_csv(index=False, float_format="%.6f", lineterminator="\n").encode()
    for content in (b"id,label,confidence\r\n0,ant,0.9\r\n", ours + b"90,ant,sure\r\n", resaved):
        put("p.csv", content)
        assert "p.csv: already exists" in refused(cli, "predict run target.npz --out p.csv")
    cli("predict run target.npz --out p.csv --overwrite")
    assert Path("p.csv").read_bytes() == ours


def test_save_replaces_only_a_model(cli, run):
    model = PartialAdapter.load("run")
    put("net/model.safetensors", TENSORS)
    with pytest.raises(ValueError, match=r"net/model\.safetensors: is not as pdavi_fast writes it"):
        model.save("net")
    assert contents("net") == {Path("net/model.safetensors"): TENSORS}
    shutil.copytree(RELEASED / "finished", "old")
    model.save("old")
    assert Path("old/model.json").read_bytes() == Path("run/model.json").read_bytes()
    assert Path("old/predictions.csv").exists()


def test_the_ranks_of_a_distributed_fit_take_turns_to_save(cli, run):
    model = PartialAdapter.load("run").set_params(distributed=True)
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(model.save, ["saved"] * 12))
    assert sorted(os.listdir("saved")) == ["model.json", "model.safetensors"]
    assert Path("saved/model.json").read_bytes() == Path("run/model.json").read_bytes()


def test_an_empty_file_may_be_replaced_but_not_a_link_to_one_or_to_nothing(cli, run):
    Path("link.csv").symlink_to("empty.csv")
    assert "already exists" in refused(cli, "predict run target.npz --out link.csv")
    put("empty.csv", b"")
    assert "already exists" in refused(cli, "predict run target.npz --out link.csv")
    cli("predict run target.npz --out empty.csv")


def test_a_released_run_can_be_overwritten(cli, run):
    shutil.copytree(RELEASED / "finished", "old")
    for names in ("total", "classification"), ("confident_share", "mean_class_weight"):
        with SummaryWriter("old/tensorboard") as writer:
            for name in names:
                writer.add_scalar(name, 1.0)
    cli(TRAIN, "--out", "old", "--overwrite")
    assert not os.listdir("old/tensorboard")
    assert results("old") == results("run")
    assert os.listdir("old/checkpoints") == os.listdir("run/checkpoints")


def test_the_old_run_stands_when_the_new_one_diverges(cli, run, monkeypatch):
    at_step(monkeypatch, 21, spoil)
    assert "training diverged" in refused(cli, f"{AGAIN} --overwrite --checkpoint-every 0")


@pytest.mark.parametrize(
    "written",
    [
        0,
        pytest.param(1, marks=pytest.mark.slow),
        pytest.param(2, marks=pytest.mark.slow),
        3,
        pytest.param(4, marks=pytest.mark.slow),
        pytest.param(5, marks=pytest.mark.slow),
    ],
)
def test_the_old_run_stands_when_the_disk_fills(cli, run, written):
    old, calls = contents("run"), iter(range(99))

    def sync(_):
        if next(calls) >= written:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        assert cli(AGAIN, "--overwrite", ok=False).error.endswith("No space left on device")
    assert old.items() <= contents("run").items()
    cli(AGAIN, "--resume" if written else "--overwrite")
    assert PartialAdapter.load("run").seed == 1


def test_a_log_that_cannot_be_written_is_named(cli, run, monkeypatch):
    monkeypatch.setattr(RecordWriter, "write", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    assert cli(AGAIN, "--overwrite", "--tensorboard", ok=False).error.endswith(".pdavi_fast: No space")


def test_an_interrupted_overwrite_resumes(cli, run):
    old = contents("run")
    cli(AGAIN, "--out", "unbroken")
    stop_at(cli, f"{AGAIN} --overwrite", 2)
    assert old.items() <= contents("run").items()
    assert "--resume, --overwrite" in refused(cli, AGAIN)
    assert "resuming the run that --overwrite began" in cli("train --out run --resume").err
    assert results("run") == results("unbroken")
    assert not list(Path().rglob(".*"))


def states_after_a_kill(folder, action):
    """Copies of `folder` as it stood before each rename and removal that `action` makes."""
    states = {}

    def noting(change):
        def changing(*arguments, **options):
            files = {path: content for path, content in contents(folder).items() if path.suffix != ".lock"}
            if (key := frozenset(files.items())) not in states:
                states[key] = shutil.copytree(folder, f"state-{len(states)}")
            return change(*arguments, **options)

        return changing

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, noting(getattr(os, name)))
        action()
    return list(states.values())


def test_a_kill_at_any_moment_of_an_overwrite_leaves_one_whole_run(cli, run):
    old = contents("run")
    states = states_after_a_kill("run", lambda: cli(AGAIN, "--overwrite"))
    new, seeds = contents("run"), []
    for state in states:
        visible = {(Path("run", path.relative_to(state)), path.read_bytes()) for path in run_files(Path(state))}
        assert visible <= old.items() or visible <= new.items()
        seeds.append(PartialAdapter.load(state).seed)
        assert seeds[-1] == 1 or visible == old.items()
    assert seeds == sorted(seeds)
    assert min(seeds.count(0), seeds.count(1)) > 5
    for state in states:
        recorded = any(b'"seed": 1' in path.read_bytes() for path in Path(state).rglob("run.json"))
        cli(AGAIN, "--out", state, "--resume" if recorded else "--overwrite")
        assert results(state) == results("run")
        assert os.listdir(f"{state}/checkpoints") == os.listdir("run/checkpoints")
        assert not list(Path(state).rglob(".*"))


def test_a_kill_at_any_moment_of_a_save_leaves_one_whole_model(cli, run):
    cli(AGAIN, "--out", "other")
    model = PartialAdapter.load("other")
    states = states_after_a_kill("run", lambda: model.save("run"))
    assert {PartialAdapter.load(state).seed for state in states} == {0, 1}
    for state in states:
        model.save(state)
        assert results(state) == results("run")


def test_predict_source_only_gives_the_baseline(cli, no_report):
    write_task(Path(), task := shifted())
    cli(TRAIN, "--steps", 100)
    cli("predict run target.npz --out p.csv --source-only")
    labels = pd.read_csv("p.csv")["label"]
    assert list(labels) == list(PartialAdapter.load("run").predict(task.target, source_only=True))
    assert not labels.equals(pd.read_csv("run/predictions.csv")["label"])


@pytest.mark.parametrize("block", [put, lambda name: Path(name).symlink_to("gone")])
def test_the_old_run_stands_when_the_new_ones_checkpoints_have_no_place(cli, run, block):
    old = results("run")
    shutil.rmtree("run/checkpoints")
    block("run/checkpoints")
    assert "run/checkpoints: is not a folder" in cli(AGAIN, "--overwrite", ok=False).error
    assert results("run") == old
    Path("run/checkpoints").unlink()
    cli("train --out run --resume")
    assert PartialAdapter.load("run").seed == 1


def test_an_input_in_an_unfinished_run_is_not_discarded_with_it(cli, run):
    put("run/.pdavi-unfinished/mine.npz", Path("target.npz").read_bytes())
    assert "is an input" in refused(cli, "train source.npz run/.pdavi-unfinished/mine.npz --out run --overwrite")
