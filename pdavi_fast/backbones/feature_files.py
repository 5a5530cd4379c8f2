"""The .npz files that `pdavi-fast embed` writes."""

from pathlib import Path
from typing import Any

import numpy as np

from pdavi_fast.data.arrays import FORMAT_VERSION
from pdavi_fast.data.domain import Domain
from pdavi_fast.storage.files import replacing


def write_npz(path: Path, domain: Domain, backbone: str) -> None:
    arrays: dict[str, Any] = {"features": domain.rows[:], "ids": domain.row_ids.astype(str)}
    if domain.labels is not None:
        arrays["labels"] = domain.labels.codes.astype(np.int64)
        arrays["class_names"] = np.array(domain.labels.categories, dtype=str)
    with replacing(path, "wb") as stream:
        np.savez(stream, backbone=backbone, format_version=FORMAT_VERSION, **arrays)
