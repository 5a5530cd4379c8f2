"""The report's charts, as coordinates that the template draws in SVG."""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.manifold import TSNE

WIDTH, HEIGHT = 400, 170  # of a line chart's plotting area
SIDE = 400  # of a map
CURVE_POINTS = 120


@dataclass(frozen=True)
class Line:
    name: str
    style: str
    points: str


class LineChart:
    """Lines over training steps."""

    def __init__(self, title: str, steps: int, low: float, high: float) -> None:
        self.title, self.steps = title, steps
        spacing = _round_spacing(high - low)
        self.low = math.floor(low / spacing) * spacing
        self.high = max(math.ceil(high / spacing) * spacing, self.low + spacing)
        self.x_ticks = [(self._x(step), f"{step:,}") for step in range(0, steps + 1, math.ceil(_round_spacing(steps)))]
        self.y_ticks = [
            (self._y(y), f"{y:.4g}") for y in np.arange(self.low, self.high + spacing / 2, spacing).round(12)
        ]
        self.lines: list[Line] = []

    def add(self, name: str, style: str, steps: np.ndarray, values: np.ndarray) -> "LineChart":
        points = [f"{self._x(step)},{self._y(value)}" for step, value in zip(steps, values, strict=True)]
        self.lines.append(Line(name, style, " ".join(points * 2 if len(points) == 1 else points)))  # one point: a dot
        return self

    def _x(self, step: float) -> float:
        return round(WIDTH * float(step) / self.steps, 1)

    def _y(self, value: float) -> float:
        return round(HEIGHT * (self.high - float(value)) / (self.high - self.low), 1)


def loss_chart(name: str, losses: np.ndarray) -> LineChart:
    """Means over runs of steps. `losses` is NaN where the term was not in use."""
    used = np.flatnonzero(np.isfinite(losses))
    parts = np.array_split(used, min(CURVE_POINTS, len(used)))
    steps, means = np.array([(part.mean(), losses[part].mean()) for part in parts]).T
    return LineChart(name, len(losses), min(0, means.min()), means.max()).add(name, "main", steps, means)


def flatten(latent: np.ndarray) -> np.ndarray:
    """(n, 2) places on a map that keeps neighbours together."""
    if np.ptp(latent, axis=0).max() == 0:  # t-SNE divides by the spread
        return np.full((len(latent), 2), SIDE / 2)
    places = TSNE(perplexity=min(20, (len(latent) - 1) / 3), max_iter=350, random_state=0).fit_transform(latent)
    return (SIDE * (places - places.min(0)) / np.ptp(places, axis=0).clip(1e-9)).astype(float).round(1)


def _round_spacing(span: float) -> float:
    """1, 2 or 5 times a power of ten, for at most six intervals."""
    rough = (span or 1) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
