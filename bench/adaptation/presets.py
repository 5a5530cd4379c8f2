"""Runs every preset on the same tasks, and rewrites their table in docs/results.md. Finished fits are not run again.

python -m bench.adaptation.presets OFFICE31 SHIFTS [--seeds N] [--out FILE]
"""

import argparse
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from bench.adaptation.tasks import DOMAINS, STANDARD_CLASSES, Labelled
from bench.pages import fill_page, table
from pdavi_fast import PartialAdapter
from pdavi_fast.data.digits import mnist_digits, uci_digits
from pdavi_fast.method.settings import PRESETS, PUBLISHED_METHODS, Settings

RESULTS = Path(__file__).with_name("presets.csv")
PAGE = Path(__file__).parents[2] / "docs" / "results.md"
COMPARED = {
    "source-only": PRESETS["source-only"],
    "no term": replace(PRESETS["dan"], method_weight=0.0),  # what the nine share, at the default learning rate
    **{name: PRESETS[name] for name in (*PUBLISHED_METHODS, "default")},
}
SHIFTS = {
    "Sentences": [("sentences/amazon", "sentences/yelp"), ("sentences/imdb", "sentences/amazon")],
    "Cells": [("cells/5p", "cells/3pv2"), ("cells/3pv1", "cells/5p")],
    "Gas": [("gas/batch1", "gas/batch6"), ("gas/batch2", "gas/batch3")],
}


def tasks(office31: Path, shifts: Path) -> Iterator[tuple[str, str, Labelled, Labelled]]:
    """The suite, the task's name, its source and its target."""
    office = {name[0].upper(): _load(office31 / f"{name}.npz") for name in DOMAINS}
    for a, b in permutations(office, 2):
        yield "Office-31, partial", f"{a}→{b}", office[a], _cut(office[b], STANDARD_CLASSES)
    for turn, (a, b) in enumerate(("AW", "DA")):  # a task of each suite first, in case the run is stopped early
        for suite, pairs in SHIFTS.items():
            source, target = (_load(shifts / f"{name}.npz") for name in pairs[turn])
            yield suite, "→".join(pairs[turn]), source, _cut(target, source[1])
        yield "Office-31, all classes", f"{a}→{b}", office[a], office[b]
    yield "Digits, partial", "M→U", mnist_digits(), _cut(uci_digits(), range(5))


def measure(settings: Settings, seed: int, source: Labelled, target: Labelled) -> dict[str, float]:
    features, truth = target
    started = time.process_time()
    model = PartialAdapter(seed, settings, device="cpu").fit(*source, features)
    seconds = time.process_time() - started
    return {"accuracy": 100 * np.mean(model.predict(features) == truth), "steps": model.steps_, "seconds": seconds}


def comparison(fits: pd.DataFrame) -> str:
    fits = fits[fits.groupby(["suite", "task", "seed"]).preset.transform("size") == len(COMPARED)]
    by_task = fits.groupby(["preset", "suite", "task"], sort=False).accuracy.mean().reset_index()
    means = by_task.pivot_table("accuracy", "preset", "suite", sort=False).loc[list(COMPARED)]
    counts = [f"{suite.task.nunique()} × {suite.seed.nunique()}" for _, suite in fits.groupby("suite", sort=False)]
    means["Mean"] = means.mean(axis=1)
    best = means.round(1).max()
    rows = [
        [preset, *(f"**{x:.1f}**" if round(x, 1) == best[suite] else f"{x:.1f}" for suite, x in row.items())]
        for preset, row in means.iterrows()
    ]
    return table(["Preset", *means.columns], [*rows, ["Tasks × seeds", *counts, ""]])


def _load(path: Path) -> Labelled:
    with np.load(path) as file:
        return file["features"].astype(np.float32), file["labels"]


def _cut(domain: Labelled, classes) -> Labelled:
    kept = np.isin(domain[1], classes)
    return domain[0][kept], domain[1][kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("office31", type=Path, help="folder of the three domains' ResNet-50 features")
    parser.add_argument("shifts", type=Path, help="folder of the sentences, cells and gas folders")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    logging.getLogger("pdavi_fast").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # the last bits of a sum depend on the thread count

    fits = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    done = {(fit["suite"], fit["task"], fit["preset"], fit["seed"]) for fit in fits}
    loaded = list(tasks(options.office31, options.shifts))
    plan = [(seed, task, preset) for seed in range(options.seeds) for task in loaded for preset in COMPARED]
    for seed, (suite, name, source, target), preset in tqdm(plan, disable=None):
        if (suite, name, preset, seed) not in done:
            key = {"suite": suite, "task": name, "preset": preset, "seed": seed}
            fits.append(key | measure(COMPARED[preset], seed, source, target))
            pd.DataFrame(fits).to_csv(options.out, index=False, float_format="%.4g")
    print(content := comparison(pd.DataFrame(fits)))
    if options.out == RESULTS:
        fill_page(PAGE, {"presets": content})


if __name__ == "__main__":
    main()
