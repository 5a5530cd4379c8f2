"""The error for input that the user can mend."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """Bad data or options. The message names the file or argument and the cause."""


class DamagedImageError(InputError):
    """An image that cannot be decoded."""


def required(module: str, *, package: str, by: Path) -> Any:
    """The module that reads a rare format."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"{by}: reading this format needs a package: pip install {package}") from error


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Name the file in whatever a parser raises: on damaged bytes they raise nearly every type there is."""
    try:
        yield
    except (InputError, ImportError, MemoryError):
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8')") from error
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise InputError(f"{path}: cannot be read as {kind} ({cause})") from error


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, quoted, for a message."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")
