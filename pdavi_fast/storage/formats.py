"""Stored files: safetensors for tensors and JSON for the rest, each with a format version. Nothing is unpickled."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from pdavi_fast.errors import InputError, reading
from pdavi_fast.storage.files import replacing

FORMAT_VERSION = 2  # format_1.py upgrades the one before


def write_json(path: Path, content: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    with replacing(path) as stream:
        json.dump({"format_version": version, **content}, stream, indent=2, ensure_ascii=False, allow_nan=False)
        stream.write("\n")


def read_json(path: Path) -> tuple[dict[str, Any], int]:
    """The content, and its format's version."""
    with reading(path, "JSON"):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        return content, _known_version(path, content.pop("format_version", None))


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory, as a backbone's tied weights do.
    own = {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    with replacing(path, "wb") as stream:
        stream.write(safetensors.torch.save(own, {"format_version": str(FORMAT_VERSION), "crc32": checksum(own)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], int]:
    """The tensors, and their format's version."""
    with reading(path, "a complete safetensors file"), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        version = _known_version(path, metadata.get("format_version"))
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - not a mapping
    if checksum(tensors) != metadata.get("crc32"):
        raise InputError(f"{path}: is damaged (its checksum does not match its content)")
    return tensors, version


def checksum(tensors: Mapping[str, Tensor]) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors named "PREFIX.something", by that something."""
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def _known_version(path: Path, version: object) -> int:
    if str(version) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"{path}: has format version {version}, but this pdavi_fast reads 1 to {FORMAT_VERSION}")
    return int(str(version))
