"""A trained model on disk: model.json describes it and model.safetensors holds what prediction needs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pdavi_fast.errors import InputError, reading
from pdavi_fast.storage import format_1
from pdavi_fast.storage.formats import checksum, read_json, read_tensors, write_json, write_tensors
from pdavi_fast.storage.outputs import DESCRIPTION, MODEL_FILES, RECORD, WEIGHTS, FolderClaim, committed

TURN_SECONDS = 120


@dataclass(frozen=True)
class Description:
    classes: list[Any]
    class_dtype: str
    columns: list[str] | None
    sizes: dict[str, int]
    settings: dict[str, Any]
    verdict: dict[str, Any]
    seed: int
    backbone: str | None  # a timm name; frozen, its weights are not stored but known by their digest
    backbone_digest: str | None
    own_backbone: bool  # a module of the caller's, whose weights are stored
    fine_tune: bool
    reading: dict[str, Any] = field(default_factory=dict)  # how the source was read

    def check(self) -> None:
        """The file is plain text, so it may have been edited."""
        for name, values, size in ("classes", self.classes, "classes"), ("columns", self.columns, "features"):
            expected = self.sizes[size]
            if (values, name) != (None, "columns") and not (isinstance(values, list) and len(values) == expected):
                raise ValueError(f"{name!r} must list the model's {expected} {size}")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("a class is listed twice")
        if np.array(self.classes, dtype=self.class_dtype).tolist() != self.classes:
            raise ValueError(f"the classes do not fit their 'class_dtype', {self.class_dtype}")


def save_model(folder: Path, description: Description, tensors: dict[str, Tensor], distributed: bool = False) -> None:
    """The ranks of a distributed fit may all save their equal models, so they take turns."""
    with FolderClaim(folder, MODEL_FILES).held(TURN_SECONDS if distributed else 0) as claim, claim.staged() as staging:
        write_tensors(staging / WEIGHTS, tensors)
        write_json(staging / DESCRIPTION, {"weights_crc32": checksum(tensors), **asdict(description)})


def load_model(folder: Path) -> tuple[Description, dict[str, Tensor]]:
    described, weights = committed(folder / DESCRIPTION), committed(folder / WEIGHTS)
    if not described.is_file():
        cause = "its training has not finished" if (folder / RECORD).exists() else f"there is no {DESCRIPTION}"
        raise InputError(f"{folder}: holds no trained model; {cause if folder.exists() else 'no such folder'}")
    (content, version), (tensors, _) = read_json(described), read_tensors(weights)
    if content.pop("weights_crc32", None) != checksum(tensors):
        raise InputError(f"{weights}: belongs to another model than the {DESCRIPTION} beside it")
    with reading(described, "a model's description"):
        if version == 1:
            content, tensors = format_1.upgraded_model(content, tensors)
        description = Description(**content)
        description.check()
    return description, tensors
