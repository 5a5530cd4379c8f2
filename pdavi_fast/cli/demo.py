"""`pdavi-fast demo`."""

import tempfile
from pathlib import Path

import numpy as np

from pdavi_fast.cli import train
from pdavi_fast.data.digits import mnist_digits, uci_digits
from pdavi_fast.errors import InputError
from pdavi_fast.storage.files import replacing
from pdavi_fast.storage.outputs import FileClaim
from pdavi_fast.storage.signatures import is_features
from pdavi_fast.timing import compare_with_torch

TARGET_DIGITS = 5


def main(out: Path | None = None) -> None:
    if out and out.exists() and any(out.iterdir()):
        raise InputError(f"{out}: is not empty; give the demo a new folder")
    out = out or Path(tempfile.mkdtemp(prefix="pdavi-fast-demo-"))
    print(f"Source: MNIST digits 0-9, labelled. Target: UCI digits 0-{TARGET_DIGITS - 1}, by other writers.")
    print("The method sees no target label, and is not told which digits the target holds.\n", flush=True)
    source, target = out / "mnist.npz", out / "uci.npz"
    features, labels = mnist_digits()
    _write(source, features, labels)
    features, labels = uci_digits()
    _write(target, features[labels < TARGET_DIGITS], labels[labels < TARGET_DIGITS])
    print(f"$ pdavi-fast train {source} {target} --out {out}", flush=True)
    train.main(out, source=str(source), target=str(target))

    print("\nForward + backward on this machine:")
    print(f"  {'operation':<26}{'shape':<30}{'pdavi_fast':>12}{'plain torch':>14}{'speed-up':>10}", flush=True)
    for name, shape, ours, plain in compare_with_torch():
        print(f"  {name:<26}{shape:<30}{1e3 * ours:>9.2f} ms{1e3 * plain:>11.2f} ms{plain / ours:>9.1f}x", flush=True)


def _write(path: Path, features: np.ndarray, labels: np.ndarray) -> None:
    with FileClaim(path, is_features).held(), replacing(path, "wb") as stream:
        np.savez(stream, features=features, labels=labels)
