"""Gathering what the report shows, and filling its template."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from pdavi_fast.data.domain import Domain
from pdavi_fast.runs.outcome import Outcome
from pdavi_fast.runs.recipe import Recipe
from pdavi_fast.runs.report import charts
from pdavi_fast.runs.report.charts import LineChart, flatten, loss_chart
from pdavi_fast.storage.files import replacing

# Limits that keep the page readable and small, whatever the data's size.
LISTED_CLASSES = 400
MATRIX_CLASSES = 40
MAP_ROWS = 250  # a side

Pair = tuple[Domain, Domain]


def write_report(path: Path, outcome: Outcome, recipe: Recipe, before: Pair, after: Pair) -> None:
    """`before` and `after` are the source and target as the source-only and the final model take them."""
    adapter, classes = outcome.adapter, outcome.classes
    maps = {"Source-only model": _map(outcome, before, True)} if outcome.adapted else {}
    if adapter.verdict_.trusted or not outcome.adapted:
        maps["Adapted model" if outcome.adapted else "Source-only model"] = _map(outcome, after, False)
    pairs = outcome.predictions.pairs
    options = recipe.choices() | {"steps": adapter.steps_, "backend": outcome.backend}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("report.html").render(
        outcome=outcome,
        charts=charts,
        source=Path(recipe.source).absolute().name,
        target=Path(recipe.target).absolute().name,
        sizes=asdict(adapter.sizes_),
        verdict=adapter.verdict_,
        present_count=int(classes["present"].sum()),
        classes=list(classes.head(LISTED_CLASSES).itertuples()),
        history=_history(outcome),
        losses=[loss_chart(name, curve) for name, curve in sorted(adapter.loss_curves_.items(), key=_total_first)],
        maps=maps,
        confusion=None if pairs is None else _confusion(pairs),
        options={name: value for name, value in options.items() if value is not None},
    )
    with replacing(path) as stream:
        stream.write(page)


def _total_first(item: tuple[str, Any]) -> tuple[bool, str]:
    return item[0] != "total", item[0]


def _history(outcome: Outcome) -> list[LineChart]:
    adapter = outcome.adapter
    steps, weights, confident = (tensor.numpy() for tensor in adapter.history_)
    if not len(steps):
        return []
    chart = LineChart("Class weights", adapter.steps_, 0, 1)
    for index, name, present in outcome.classes[["name", "present"]].head(LISTED_CLASSES)[::-1].itertuples():
        chart.add(name, "present" if present else "absent", steps, weights[:, index])
    share = LineChart("Confident target rows, %", adapter.steps_, 0, 100).add(
        "confident", "main", steps, 100 * confident
    )
    return [chart, share]


def _map(outcome: Outcome, domains: Pair, source_only: bool) -> list[tuple[float, float, str, str]]:
    """A sample of both domains as (x, y, style, caption)."""
    adapter, generator = outcome.adapter, np.random.default_rng(0)
    source, target = (side.subset(np.sort(generator.permutation(len(side))[:MAP_ROWS])) for side in domains)
    latent = np.concatenate([adapter.embed(side, source_only=source_only) for side in (source, target)])
    present = set(adapter.classes_[adapter.present_])
    assert source.labels is not None
    notes = [("source" if name in present else "absent", f"source: {name}") for name in source.labels]
    predicted = adapter.predict(target, source_only=source_only)
    notes += [
        ("target", f"target {id_}: predicted {name}") for id_, name in zip(target.row_ids, predicted, strict=True)
    ]
    return [(x, y, *note) for (x, y), note in zip(flatten(latent), notes, strict=True)]


def _confusion(pairs: pd.DataFrame) -> dict[str, Any]:
    """Rows are true classes. Columns are the same classes, then those they are most often taken for."""

    def commonest(rows: pd.DataFrame, key: str, limit: int) -> list[str]:
        return list(rows.groupby(key, sort=False)["rows"].sum().nlargest(limit).index)

    errors = pairs.assign(rows=pairs["rows"].where(pairs["true"] != pairs["predicted"], 0))
    kept = pairs[pairs["true"].isin(commonest(errors, "true", MATRIX_CLASSES))]
    true = list(kept["true"].unique())
    columns = true + commonest(kept[~kept["predicted"].isin(true)], "predicted", MATRIX_CLASSES // 2)
    table = kept.pivot(index="true", columns="predicted", values="rows").reindex(true).fillna(0)
    counts = table.reindex(columns=columns, fill_value=0).to_numpy(int)
    totals = table.to_numpy(int).sum(1)
    if (rest := totals - counts.sum(1)).any():
        columns, counts = [*columns, "(all others)"], np.column_stack([counts, rest])
    rows = list(zip(true, totals.tolist(), counts.tolist(), strict=True))
    return {"columns": columns, "rows": rows, "left_out": pairs["true"].nunique() - len(true)}
