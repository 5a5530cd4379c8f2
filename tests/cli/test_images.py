import json
import os
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from pdavi_fast.backbones.timm_backbone import TimmBackbone
from pdavi_fast.method import AdaptationModel, Verdict
from pdavi_fast.train.adapter import PartialAdapter
from tests.train.samples import COLOURS, write_backbone, write_images

TRAIN = "train a b --backbone net --out run --steps 100"


@pytest.fixture
def folders(cli, tmp_path):
    write_images(tmp_path / "a", list(COLOURS), 8)
    write_images(tmp_path / "b", ["green", "red"], 6, seed=1)  # by folder order these would be blue and green
    write_backbone(tmp_path / "net")


def accuracy(run="run"):
    return json.loads(Path(run, "metrics.json").read_text())["target_accuracy"]


def test_folders_to_predictions_and_the_cache_spares_a_second_pass(cli, folders, no_report, monkeypatch):
    cli(TRAIN)
    assert accuracy() == 100
    assert pd.read_csv("run/predictions.csv")["id"][0] == "green/00.png"
    monkeypatch.delattr(TimmBackbone, "pixels")
    for name in "ab":
        cli(f"embed {name} --backbone net --out {name}.npz")
    cli("train a.npz b.npz --out features --steps 100")
    cli("predict run b --out images.csv")
    cli("predict run b.npz --out embedded.csv")
    for file in ("features/predictions.csv", "images.csv", "embedded.csv"):
        assert Path(file).read_bytes() == Path("run/predictions.csv").read_bytes()
    assert "no timm backbone" in cli("predict features b --out p.csv", ok=False).error
    write_backbone(Path("net"), seed=1)
    assert "no longer has the weights" in cli("predict run b --out p.csv", ok=False).error


def test_fine_tuning_changes_the_backbone_and_learns(cli, folders, monkeypatch):
    monkeypatch.setattr(AdaptationModel, "verdict", Verdict(True, 0, ""))
    cli(TRAIN, "--fine-tune", "--steps", 60, "--batch-size", 8, "--backbone-learning-rate", 1e-4)
    assert accuracy() == 100
    tuned = PartialAdapter.load("run", device="cpu").backbone_
    # In 48 steps the default rate cannot move a weight this far.
    assert (next(tuned.parameters()) - next(TimmBackbone("net").parameters())).abs().max() > 5e-4
    cli("predict run b --out again.csv")
    assert Path("again.csv").read_bytes() == Path("run/predictions.csv").read_bytes()


def test_avif_is_read(cli, folders, no_report):
    cli(TRAIN, "--steps", 5)
    Image.open("b/red/00.png").save("red.avif")
    cli("predict run red.avif --out p.csv")
    assert list(pd.read_csv("p.csv")["label"]) == ["red"]


def test_faults_with_images_give_one_line(cli, folders):
    assert "backbone 'no_such_net' cannot be loaded" in cli(TRAIN, "--backbone", "no_such_net", ok=False).error
    assert "fine-tuning needs images" in cli("train a target.npz --backbone net --fine-tune --out run", ok=False).error
    assert "a/red: the source has no labels" in cli("train a/red b --backbone net --out run", ok=False).error
    Path("b/red/03.png").write_bytes(b"not an image")
    assert "b/red/03.png: cannot be read as an image" in cli(TRAIN, ok=False).error


def test_damaged_images_are_all_named_and_can_be_skipped(cli, folders, no_report):
    damaged = ["a/blue/01.png", "a/red/02.png", "b/red/03.png"]
    for name in damaged:
        Path(name).write_bytes(Path(name).read_bytes()[:60])
    error = cli(TRAIN, ok=False).error
    assert all(word in error for word in [*damaged, "--skip-damaged"])
    assert "red/02.png" in cli("embed a --backbone net --out a.npz", ok=False).error
    assert "left out 2 damaged images: 'blue/01.png', 'red/02.png'" in cli(TRAIN, "--skip-damaged").err
    assert (accuracy(), len(pd.read_csv("run/predictions.csv"))) == (100, 11)
    assert "Wrote 11 " in cli("predict run b --out p.csv --skip-damaged").out
    assert "each of 11 " in cli("embed b --backbone net --out b.npz --skip-damaged").out


def test_float_images_in_lists_from_another_machine(cli, folders, no_report):
    for side, names in (("a", ["dark", "light", "grey"]), ("b", ["light", "dark"])):
        lines = []
        for number, name in enumerate(names):
            Path("deep", side, name).mkdir(parents=True)
            for index in range(8):
                level = {"dark": 0.1, "grey": 0.5, "light": 0.9}[name] + 0.004 * index
                Image.new("F", (32, 32), level).save(f"deep/{side}/{name}/{index}.tif")
                lines.append(f"/home/someone/{side}/{name}/{index}.tif {number}\n")
        Path(f"{side}.txt").write_text("".join(lines))
    cli("train a.txt b.txt --backbone net --out run --steps 100 --image-root deep")
    assert accuracy() == 100
    assert "Accuracy: 100.0%" in cli("predict run b.txt --out p.csv --image-root deep").out


@pytest.mark.slow
@pytest.mark.skipif("PDAVI_FAST_OFFICE31" not in os.environ, reason="PDAVI_FAST_OFFICE31 is not set")
def test_office31_images_score_within_a_point_of_their_features(cli, no_report):
    folder = Path(os.environ["PDAVI_FAST_OFFICE31"])
    classes = "back_pack,bike,calculator,headphones,keyboard,laptop_computer,monitor,mouse,mug,projector"
    cli("train --out images --target-classes", classes, folder / "images/dslr", folder / "images/webcam")
    cli("train --out features --target-classes", classes, folder / "dslr.npz", folder / "webcam.npz")
    assert accuracy("images") == pytest.approx(accuracy("features"), abs=1)
