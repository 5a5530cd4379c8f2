"""Loading a model after its description was edited, or timm was changed."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import timm.data

from pdavi_fast import PartialAdapter
from pdavi_fast.backbones.timm_backbone import TimmBackbone
from pdavi_fast.errors import InputError
from tests.train.samples import COLOURS, write_backbone, write_images


def edit(folder, **changes):
    path = Path(folder, "model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"classes": ["ant", "bee", "cat", "dog"]},
        {"classes": ["ant", "bee", "cat", "dog", "eel", "fox"]},
        {"classes": ["ant", "bee", "cat", "dog", "dog"]},
        {"classes": "abcde"},
        {"classes": None},
        {"class_dtype": "<U2"},
        {"class_dtype": "<i8"},
        {"columns": ["a", "b"]},
        {"sizes": {"features": 9, "classes": 5, "source_rows": 150, "target_rows": 90}},
        {"sizes": {}},
        {"settings": {"steps": -1}},
    ],
    ids=str,
)
def test_an_edited_description_is_named(tmp_path, changes):
    folder = shutil.copytree(Path(__file__).with_name("format_1") / "finished", tmp_path / "model")
    edit(folder, **changes)
    with pytest.raises(InputError, match=r"model\.json: cannot be read as"):
        PartialAdapter.load(folder)


def give_input_size_as(kind, monkeypatch):
    """From a folder or the hub, timm 1.0.16 gives a list and 1.0.32 a tuple."""
    resolve = timm.data.config.resolve_model_data_config
    monkeypatch.setattr(
        timm.data, "resolve_model_data_config", lambda x: resolve(x) | {"input_size": kind((3, 32, 32))}
    )


def digest_in_format_1(backbone):
    text = repr(("test_resnet", backbone.config)).encode()
    weights = b"".join(weight.numpy().tobytes() for weight in backbone.model.state_dict().values())
    return hashlib.sha256(text + weights).hexdigest()


@pytest.mark.parametrize(("then", "now"), [(list, tuple), (tuple, list), (tuple, tuple)])
def test_a_model_and_its_cached_features_outlive_a_change_of_timm(tmp_path, monkeypatch, then, now):
    monkeypatch.setenv("PDAVI_FAST_CACHE", str(tmp_path / "cache"))
    images, net = write_images(tmp_path / "a", list(COLOURS), 2), write_backbone(tmp_path / "net")
    give_input_size_as(then, monkeypatch)
    model = PartialAdapter(steps=5, backbone=net).fit(images, None, images)
    model.save(tmp_path)
    expected, digest, old_digest = model.predict(images), model.backbone_.digest(), digest_in_format_1(model.backbone_)

    give_input_size_as(now, monkeypatch)
    monkeypatch.delattr(TimmBackbone, "pixels")  # so every feature must come from the cache
    assert PartialAdapter.load(tmp_path).backbone_.digest() == digest
    edit(tmp_path, backbone_digest=old_digest)
    (cache,) = (tmp_path / "cache").iterdir()
    cache.rename(cache.with_name(f"features-v1-{old_digest[:32]}.sqlite"))
    assert (PartialAdapter.load(tmp_path).predict(images) == expected).all()
