"""Features of images already seen, kept on disk by the content of the image and the weights of the backbone."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import platformdirs

from pdavi_fast.data.images import content_key
from pdavi_fast.progress import progress

FORMAT_VERSION = 1
BATCH = 32


def cache_folder() -> Path:
    return Path(os.environ.get("PDAVI_FAST_CACHE") or platformdirs.user_cache_dir("pdavi_fast"))


def cached_features(
    paths: Sequence[Path], digests: Iterable[str], embed: Callable[[list[Path]], np.ndarray]
) -> np.ndarray:
    """Features (n, width) of the images. `embed` sees only those that the backbone with these digests has not."""
    files = (cache_folder() / f"features-v{FORMAT_VERSION}-{digest[:32]}.sqlite" for digest in digests)
    file = next(files)
    if not os.path.exists(file):
        file = next(filter(os.path.exists, files), file)
    features = np.empty((0, 0), dtype=np.float32)
    with suppress(OSError):  # reported below, when the file cannot be opened
        file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            closing(sqlite3.connect(file, timeout=600)) as store,
            progress(None, "Embedding", total=len(paths), unit="image") as bar,
        ):
            store.execute("CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB NOT NULL)")
            for start in range(0, len(paths), BATCH):
                batch = _batch(store, paths[start : start + BATCH], embed)
                if start == 0:
                    features = np.empty((len(paths), batch.shape[1]), dtype=np.float32)
                features[start : start + BATCH] = batch
                bar.update(len(batch))
    except sqlite3.Error as error:
        advice = "this feature cache is safe to delete, and PDAVI_FAST_CACHE moves it"
        raise OSError(None, f"{error}; {advice}", str(file)) from error
    return features


def _batch(store: sqlite3.Connection, paths: Sequence[Path], embed: Callable[[list[Path]], np.ndarray]) -> np.ndarray:
    keys = [content_key(path) for path in paths]
    found = dict(store.execute(f"SELECT image, value FROM features WHERE image IN ({','.join('?' * len(keys))})", keys))
    if missing := {key: path for key, path in zip(keys, paths, strict=True) if key not in found}:
        fresh = dict(zip(missing, (row.astype("<f4").tobytes() for row in embed(list(missing.values()))), strict=True))
        with store:  # one transaction a batch, so an interrupted pass keeps what it has done
            store.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", fresh.items())
        found |= fresh
    return np.stack([np.frombuffer(found[key], dtype="<f4") for key in keys])
