"""Telling, by its content, whether this or an earlier pdavi_fast wrote a file."""

import json
import mmap
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

Signature = Callable[[Path], bool]

EVENTS_SUFFIX = ".pdavi_fast"
HEAD_BYTES = 4096
JSON_BYTES = 1 << 27  # a model with a million named columns stays below

_CELL = rb'(?:"(?:[^"]|"")*+"|[^,"\r\n]*+)'
_PREDICTIONS = re.compile(rb"id,label,confidence\r\n(?:%b,%b,[01]\.\d{6}\r\n)++" % (_CELL, _CELL))


def is_predictions(path: Path) -> bool:
    """Every line must be as `Predictions.write` leaves it: the header alone is anybody's."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return bool(_PREDICTIONS.fullmatch(content))


def is_features(path: Path) -> bool:
    """With the arrays of `write_npz`, and none that someone has added."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
    except zipfile.BadZipFile:
        return False
    return names - {"labels", "class_names"} == {"backbone", "format_version", "features", "ids"}


def _json_with(*keys: str) -> Signature:
    def matches(path: Path) -> bool:
        try:
            content = json.loads(path.read_bytes()) if path.stat().st_size < JSON_BYTES else None
        except (ValueError, RecursionError):
            return False
        return isinstance(content, dict) and {"format_version", *keys} <= content.keys()

    return matches


def _head_with(pattern: str) -> Signature:
    """The start is enough, so a file of ours that was cut short is still known."""

    def matches(path: Path) -> bool:
        with path.open("rb") as stream:
            return bool(re.search(pattern.encode(), stream.read(HEAD_BYTES), re.DOTALL))

    return matches


is_record = _json_with("recipe", "sha256")
is_metrics = _json_with("backend", "class_weights")
is_description = _json_with("weights_crc32")
is_tensors = _head_with(r'\A.{8}\{"__metadata__":\{(?:"crc32":"\w{8}",?|"format_version":"\d+",?){2}\}')
is_report = _head_with("""content="default-src 'none'; style-src 'unsafe-inline'">\\s*<title>[^<]* → """)
_logs_our_scalars = _head_with(
    r"\x05total\x15.*\x0eclassification\x15|\x0fconfident_share\x15.*\x11mean_class_weight\x15"
)


def is_events(path: Path) -> bool:
    """0.1.0's logs have no suffix, and are known by their scalars' tags."""
    return path.name.endswith(EVENTS_SUFFIX) or _logs_our_scalars(path)
