from typing import NamedTuple

import pytest

from pdavi_fast.cli import main
from tests.train.samples import blobs, write_task


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def error(self) -> str:
        """The one line of a failed command, notes aside."""
        (line,) = (line for line in self.err.splitlines() if not line.startswith("note: "))
        assert self.code != 0
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in a folder that holds source.npz and target.npz."""
    write_task(tmp_path, blobs())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PDAVI_FAST_CACHE", str(tmp_path / "cache"))

    def run(line, *more, ok=True):
        try:
            code = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            code = stop.code
        result = Result(code, *capsys.readouterr())
        assert (code == 0) == ok, result
        return result

    return run


@pytest.fixture
def no_report(monkeypatch):
    """The report's maps take longer than these tests' training."""
    monkeypatch.setattr("pdavi_fast.runs.run.write_report", lambda *_: None)
