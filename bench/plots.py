"""The benchmark plots."""

from pathlib import Path

from matplotlib.figure import Figure

OURS, PEER = "#1f6fb2", "#8a8a8a"


def plot_speedups(speedups: dict[tuple[str, ...], float], machine: str, path: Path) -> None:
    """`speedups` maps (operation, shape) to the ratio against the faster peer."""
    titles = list(dict.fromkeys(title for title, _ in speedups))
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(titles)), titles, strict=True):
        ratios = {shape.replace(" × ", "\n× "): ratio for (name, shape), ratio in speedups.items() if name == title}
        axes.bar_label(axes.bar(list(ratios), list(ratios.values()), color=OURS), fmt="%.1f×")
        axes.axhline(1, color=PEER, linestyle="--")
        axes.set(title=title, yticks=[], ymargin=0.15)
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(
        f"Forward + backward against the faster of eager torch and torch.compile (dashed). {machine}", size=10
    )
    figure.savefig(path, dpi=100)


def plot_growth(times: dict[tuple[str, tuple], dict[str, float]], path: Path) -> None:
    """`times` maps (operation, shape) to each contender's seconds."""
    titles = list(dict.fromkeys(title for title, _ in times))
    figure = Figure(figsize=(11, 3), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        own = {shape: seconds for (name, shape), seconds in times.items() if name == title}
        for contender, name, color in (("eager", "eager torch", PEER), ("function", "pdavi_fast", OURS)):
            milliseconds = [seconds[contender] * 1e3 for seconds in own.values()]
            axes.loglog([shape[0] for shape in own], milliseconds, "o-", color=color, label=name)
        axes.set(title=title, xlabel=" × ".join(["rows", *map(str, next(iter(own))[1:])]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("ms")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)
