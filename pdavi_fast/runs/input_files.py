"""The files that a command reads, which no output may replace."""

from collections.abc import Iterator
from pathlib import Path

from pdavi_fast.data.arrays import label_files
from pdavi_fast.data.domain import Domain


def named_paths(*names: str | Path | None) -> list[Path]:
    """The files and folders that inputs and backbones name, with the labels that may lie beside an array."""
    paths = [Path(str(name).removeprefix("local-dir:")) for name in names if name]
    return paths + [file for path in paths if path.is_file() for file in label_files(path)]


def image_files(domain: Domain) -> Iterator[Path]:
    if domain.holds_images:
        yield from map(Path, domain.rows[:])
