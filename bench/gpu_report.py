"""The goals and timings of `make gpu-check`, as Markdown."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence

import torch

from bench.gpu_cases import Ahead, Case, Figure, Under, Within, Work
from bench.gpu_contenders import DEFAULT, FLOORS, OURS, Contender

# The manual's bounds on the relative error of a gradient.
PROMISED_ERROR = {torch.float32: 1e-4, torch.bfloat16: 2**-6}
FIGURE_NAMES = {"kernel": "kernel time", "wall": "wall time", "memory": "memory"}
NOT_MEASURED = "not measured"

Row = dict[Contender, dict]  # each contender's figures on one case

METHOD = """Forward + backward, in milliseconds. Kernel time and launches are from torch's profiler. Wall time is the
median over bursts of calls queued without waiting. Memory is the peak beyond the inputs. Errors are relative (L2)
against float64, on a sample of the output and of each gradient. A peer is of equal accuracy if its errors are within
the manual's bound for gradients, or twice ours. Liger leaves out the entropy, and always counts. The share of the limit
is the least time that the bytes, tensor-core products or logarithms need, over the kernel time."""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def _error(figures: dict) -> float:
    return max(figures.get("value_error", 0), figures.get("gradient_error", 0))


def is_wrong(case: Case, figures: dict) -> bool:
    return _error(figures) > PROMISED_ERROR[case.dtype]


def fastest_peer(case: Case, row: Row, figure: Figure) -> tuple[Contender | None, str]:
    """The fastest of equal accuracy or else of any, and its name."""
    peers = [peer for peer in case.contenders if peer not in (*OURS, *FLOORS) and figure in row[peer]]
    bound = max(PROMISED_ERROR[case.dtype], 2 * _error(row[DEFAULT]))
    equals = [peer for peer in peers if _error(row[peer]) <= bound]
    best = min(equals or peers, key=lambda peer: row[peer][figure], default=None)
    return best, "" if best is None else best.name if equals else f"{best.name}, which is less accurate"


def judge(case: Case, goal: Ahead | Within | Under, row: Row) -> tuple[str, str, str]:
    """The goal in words, what was measured, and the verdict."""
    ours = row[DEFAULT].get(goal.figure)
    if isinstance(goal, Under):
        unit, scale = ("GB", 1e9) if goal.figure == "memory" else ("s", 1)
        words = f"Under {goal.limit / scale:g} {unit} of {FIGURE_NAMES[goal.figure]}"
        if ours is None:
            return words, "", NOT_MEASURED
        result, met = f"{ours / scale:.3g} {unit}", ours < goal.limit
    else:
        rival, name = (goal.rival, goal.rival.name) if goal.rival else fastest_peer(case, row, goal.figure)
        relation = "Within {:g}× of {}" if isinstance(goal, Within) else "{:g}× as fast as {}"
        words = relation.format(goal.factor, name if goal.rival else "the fastest peer")
        words += f", {FIGURE_NAMES[goal.figure]}"
        if ours is None or rival is None or goal.figure not in row[rival]:
            return words, "", NOT_MEASURED
        ratio = ours / row[rival][goal.figure] if isinstance(goal, Within) else row[rival][goal.figure] / ours
        result = f"{ratio:.2f}×" + ("" if goal.rival else f" ({name})")
        met = ratio <= goal.factor if isinstance(goal, Within) else ratio >= goal.factor
    if is_wrong(case, row[DEFAULT]):
        return words, result, "**missed**: inaccurate"
    untimed = [peer.name for peer in case.contenders if peer not in (*OURS, *FLOORS) and goal.figure not in row[peer]]
    if met and untimed and isinstance(goal, Ahead) and not goal.rival:
        return words, result, f"met, without {' or '.join(untimed)}"
    return words, result, "met" if met else "**missed**"


def _cells(case: Case, contender: Contender, figures: dict, rates: Work | None) -> list[str]:
    def shown(name: str, scale: float = 1, style: str = ".3g") -> str:
        return format(figures[name] * scale, style) if name in figures else ""

    share = ""
    if rates and "kernel" in figures and contender not in FLOORS:
        least = max(amount / rate for amount, rate in zip(case.work(), rates, strict=True) if amount)
        share = "" if math.isnan(least) else f"{least / figures['kernel']:.0%}"
    note = figures.get("problem", "" if "launches" in figures else "not reached")
    if contender in OURS and is_wrong(case, figures):
        note = "**inaccurate**"
    times = [shown("kernel", 1e3), shown("wall", 1e3), shown("launches"), shown("memory", 1e-6, ",.1f")]
    return [contender.name, *times, shown("value_error", 1, ".0e"), shown("gradient_error", 1, ".0e"), share, note]


def format_records(rows: dict[Case, Row], environment: dict[str, str]) -> str:
    """Return JSON Lines with one record for each contender that has a time."""
    return "".join(
        json.dumps({**environment, "case": case.title, "contender": contender.name, **figures}, ensure_ascii=False)
        + "\n"
        for case, row in rows.items()
        for contender, figures in row.items()
        if "kernel" in figures and "sample" not in figures
    )


def sections(rows: dict[Case, Row], rates: Work | None) -> Iterator[str]:
    goals = [(case.title, *judge(case, goal, row)) for case, row in rows.items() for goal in case.goals]
    yield "## Goals, for the default selection\n\n" + table(["Case", "Goal", "Result", "Verdict"], goals)
    yield f"## Timings\n\n{METHOD}\n"
    if rates:
        yield f"The device copies {rates.bytes / 1e12:.3g} TB/s and multiplies {rates.flops / 1e12:.3g} TFLOP/s.\n"
    header = ["Contender", "Kernel", "Wall", "Launches", "MB", "Value error", "Gradient error", "Of the limit", "Note"]
    for case, row in rows.items():
        cells = [_cells(case, contender, figures, rates) for contender, figures in row.items()]
        yield f"### {case.title}\n\n{table(header, cells)}"
