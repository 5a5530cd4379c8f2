"""Time and peak memory of each reader, and of `pdavi-fast train` on wide and on sparse rows.

    python -m bench.reading [--readers] [--training]

Fills the tables of docs/benchmarks.md. Every measurement is made in a process of its own. Linux only.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.io
import scipy.sparse
import torch
from PIL import Image
from sklearn.datasets import dump_svmlight_file

from bench.pages import fill_page, table
from pdavi_fast import cli
from pdavi_fast.data.inputs import read_domain

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
SHAPES = ((2000, 100), (20_000, 100), (2000, 1000))
CLASSES = 10


def frame(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("f").assign(label=y)


def write_csv(path: Path, x: np.ndarray, y: np.ndarray) -> None:
    with pa.output_stream(path) as stream:
        pyarrow.csv.write_csv(pa.table(frame(x, y)), stream)


def write_workbook(path: Path, x: np.ndarray, y: np.ndarray) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [list(frame(x, y)), *np.column_stack([x, y]).round(6).tolist()]:
        sheet.append(row)
    book.save(path)


def write_arff(path: Path, x: np.ndarray, y: np.ndarray) -> None:
    header = ["@relation rows", *(f"@attribute {name} numeric" for name in frame(x, y)), "@data"]
    np.savetxt(path, np.column_stack([x, y]), "%.7g", ",", header="\n".join(header), comments="")


def write_images(path: Path, x: np.ndarray, y: np.ndarray) -> None:
    """A folder, and a list if that is what `path` names."""
    folder, names = path.with_suffix(""), [f"{label}/{row}.jpg" for row, label in enumerate(y)]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(folder / name)
    if path.suffix:
        path.write_text("".join(f"{folder.name}/{name} {label}\n" for name, label in zip(names, y, strict=True)))


WRITERS = {
    ".npy": lambda path, x, y: np.save(path, x),
    ".npz": lambda path, x, y: np.savez(path, features=x, labels=y),
    ".sparse.npz": lambda path, x, y: scipy.sparse.save_npz(path, scipy.sparse.csr_array(x * (x > 1.28))),
    ".mat": lambda path, x, y: scipy.io.savemat(path, {"fts": x, "labels": y}),
    ".pt": lambda path, x, y: torch.save({"features": torch.tensor(x), "labels": torch.tensor(y)}, path),
    ".parquet": lambda path, x, y: frame(x, y).to_parquet(path),
    ".feather": lambda path, x, y: frame(x, y).to_feather(path),
    ".csv": write_csv,
    ".csv.gz": write_csv,
    ".svm": lambda path, x, y: dump_svmlight_file(x * (x > 1.28), y, str(path)),
    ".arff": write_arff,
    ".xlsx": write_workbook,
    "": write_images,
    ".list": write_images,
}
TITLES = {".sparse.npz": "Sparse `.npz`", "": "Image folder", ".list": "Image list"}
PEERS = {"`.csv` by pandas": pd.read_csv, "`.csv` by pyarrow": pyarrow.csv.read_csv}


def apart(function: Callable, *arguments: object, start: str = "fork"):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *arguments).result()


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measured(work: Callable, rehearsal: object, argument: object) -> tuple[float, float, float]:
    """CPU seconds, peak MB beyond what the process held after a small `rehearsal`, and peak MB in all."""
    work(rehearsal)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = megabytes("VmRSS"), time.process_time()
    work(argument)
    return time.process_time() - started, megabytes("VmHWM") - before, megabytes("VmHWM")


def read(path: Path) -> None:
    domain = read_domain(path)
    if not domain.holds_images:
        domain.checked()


def write(path: Path, suffix: str, rows: int, width: int) -> None:
    generator = np.random.default_rng(0)
    WRITERS[suffix](path, generator.standard_normal((rows, width), np.float32), generator.integers(CLASSES, size=rows))


def readers(folder: Path) -> str:
    def figures(work: Callable, suffix: str) -> list[str]:
        shapes = [(50, 10), *(SHAPES[:2] if WRITERS[suffix] is write_images else SHAPES)]
        small, *paths = (folder / f"{rows}x{width}{suffix}" for rows, width in shapes)
        for path, shape in zip([small, *paths], shapes, strict=True):
            if not path.exists():
                apart(write, path, suffix, *shape)
        cells = ["{:.3f} s, {:.0f} MB".format(*apart(measured, work, small, path)) for path in paths]
        return cells + [""] * (len(SHAPES) - len(cells))

    rows = [[TITLES.get(suffix, f"`{suffix}`"), *figures(read, suffix)] for suffix in WRITERS]
    rows += [[title, *figures(peer, ".csv")] for title, peer in PEERS.items()]
    return table(["Input", *(f"{rows:,} × {width:,}" for rows, width in SHAPES)], rows)


def write_task(folder: Path, rows: int, width: int, sparse: bool) -> list[Path]:
    """Each class favours columns of its own. The target has half the classes, and a tenth of the rows if dense."""
    folder.mkdir()
    generator, paths = np.random.default_rng(0), []
    for side, count, classes in (("source", rows, CLASSES), ("target", rows if sparse else rows // 10, CLASSES // 2)):
        labels = generator.integers(classes, size=count)
        columns = generator.integers(width, size=(count, 100), dtype=np.int32)
        columns[:, :20] = (50 * labels[:, None] + columns[:, :20] % 50) % width
        starts = np.arange(0, columns.size + 1, 100, dtype=np.int32)
        x = scipy.sparse.csr_array((np.ones(columns.size, np.float32), columns.ravel(), starts), (count, width))
        x.sum_duplicates()
        paths.append(folder / f"{side}.{'npz' if sparse else 'npy'}")
        scipy.sparse.save_npz(paths[-1], x, compressed=False) if sparse else np.save(paths[-1], x.toarray())
        np.save(paths[-1].with_suffix(".labels.npy"), labels)
    return paths


def train(paths: list[Path]) -> None:
    run = Path(tempfile.mkdtemp(dir=paths[0].parent), "run")
    with run.with_name("summary").open("w") as summary, redirect_stdout(summary):
        if cli.main(["train", *map(str, paths), "--out", str(run), "--device", "cpu"]):
            raise SystemExit("training failed")


def training(folder: Path) -> str:
    small, rows = apart(write_task, folder / "small", 200, 600, False), []
    # A forked process does not count the library code that only its parent has touched.
    baseline = apart(measured, train, small, small, start="spawn")[2]
    for title, *task in (("`.npy`", 1000, 30_000, False), ("Sparse, 100 values a row", 200_000, 20_000, True)):
        paths = apart(write_task, folder / str(task[0]), *task)
        seconds, added, _ = apart(measured, train, small, paths)
        accuracy = re.search(r"accuracy: ([\d.]+%)", next(paths[0].parent.glob("*/summary")).read_text())[1]
        size = sum(path.stat().st_size for path in paths) / 1e6
        figures = f"{size:.0f} MB", f"{seconds:.0f} s", f"{added:,.0f} MB", f"{baseline + added:,.0f} MB", accuracy
        rows.append([f"{title}, {task[0]:,} × {task[1]:,}", *figures])
        print(*rows[-1], sep="; ", flush=True)
    return table(["Source", "Both files", "CPU time", "Memory added", "Whole process", "Accuracy"], rows)


def main() -> None:
    parts = {"readers": readers, "training": training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in parts:
        parser.add_argument(f"--{name}", action="append_const", const=name, dest="parts", help="only this table")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            content = parts[name](Path(folder))
        print(content)
        fill_page(PAGE, {f"reading: {name}": content})


if __name__ == "__main__":
    main()
