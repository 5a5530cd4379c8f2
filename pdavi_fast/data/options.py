"""What a user can say about how an input is read."""

import codecs
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from pdavi_fast.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """The command line's options of the same names.

    Attributes:
        label_column, id_column: a table's column, by name or by position: 0 is the first and -1 the last.
        image_root: where a list's images are, whatever prefix its paths have.
        skip_damaged: leave out the images that cannot be decoded.
        encoding: of text that is not UTF-8.
    """

    label_column: str | int | None = None
    id_column: str | int | None = None
    image_root: str | Path | None = None
    skip_damaged: bool = False
    encoding: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise InputError(f"encoding {self.encoding!r} is unknown; give one such as cp1252 or utf-16") from error

    @classmethod
    def among(cls, values: dict[str, Any]) -> Self:
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})
