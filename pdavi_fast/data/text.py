"""Opening text files, and one spelling for the names in them."""

import bz2
import gzip
import lzma
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pdavi_fast.errors import InputError, reading

COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def format_suffix(path: Path) -> str:
    """ ".csv" for "a.CSV.gz"."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@contextmanager
def text_lines(path: Path, kind: str, encoding: str | None) -> Iterator[Iterator[str]]:
    """The lines, with their ends. An error in the block is reported as the file's."""
    with (
        reading(path, kind),
        COMPRESSED.get(path.suffix.lower(), open)(path, "rt", encoding=encoding or "utf-8", newline="") as file,
    ):
        try:
            yield chain([file.readline().removeprefix("\ufeff")], file)
        except UnicodeError as error:
            advice = "save it as UTF-8, or name its encoding with --encoding, such as cp1252 or utf-16"
            raise InputError(f"{path}: not {encoding or 'UTF-8'} text; {advice}") from error


def as_text(value: Any) -> str:
    """One spelling for a name, whichever system or format stored it."""
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, float | np.floating) and float(value).is_integer():  # MATLAB stores every label as a double
        value = int(value)
    return unicodedata.normalize("NFC", str(value)).rstrip("\0").strip()


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
