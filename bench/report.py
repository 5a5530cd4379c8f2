"""Keeps a benchmark run as data in bench/results, and draws the tables and plots of docs/benchmarks.md from that data.

python -m bench.report [PYTEST_BENCHMARK_JSON]
"""

import json
import statistics
import sys
from importlib.metadata import version
from pathlib import Path

from bench.limits import limit_seconds
from bench.pages import fill_page, table
from bench.plots import plot_growth, plot_speedups
from bench.workloads import SWEPT
from pdavi_fast.backends import describe
from pdavi_fast.timing.workloads import WORKLOADS

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"
MMD_LIBRARIES = ["dalib", "geomloss", "pykeops"]


def keep(raw_path: Path) -> None:
    raw = json.loads(raw_path.read_text())
    cpu = raw["machine_info"]["cpu"]
    machine = {
        "cpu": f"{cpu['brand_raw']} (family {cpu.get('family')})",
        "kernels": describe()["cpu"].removeprefix("available: "),
        "python": raw["machine_info"]["python_version"],
        **{package: version(package) for package in ["torch", *MMD_LIBRARIES]},
    }
    cases = [
        {**case["extra_info"], "seconds": case["stats"]["median"], "fastest": case["stats"]["min"]}
        for case in raw["benchmarks"]
    ]
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "kernels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [machine, *cases]))


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def by_shape(cases: list[dict], kind: str, field: str = "seconds") -> dict[tuple[str, tuple], dict[str, float]]:
    """(operation, shape) to each contender's figure."""
    grouped: dict[tuple[str, tuple], dict[str, float]] = {}
    for case in cases:
        if case["kind"] == kind and field in case:
            grouped.setdefault((case["operation"], tuple(case["shape"])), {})[case["contender"]] = case[field]
    return grouped


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def label(operation: str, shape: tuple) -> list[str]:
    return [SWEPT[operation].title, " × ".join(f"{size:,}" for size in shape)]


def speedup(times: dict[str, float], name: str = "function") -> float:
    return min(times["eager"], times["compiled"]) / times[name]


def kernel_tables(machine: dict, cases: list[dict]) -> dict[str, str]:
    rate = {case["contender"]: case["amount"] / case["fastest"] for case in cases if case["kind"] == "machine"}
    flop_rate, bandwidth = max(rate["blas"], rate["onednn"]), max(rate["copy"], rate["scale"])
    headline = by_shape(cases, "headline")

    def against_peers(times: dict[str, float]) -> list[str]:
        peers = [f"{ms(times[name])} ({times[name] / times['function']:.1f}×)" for name in ("eager", "compiled")]
        return [ms(times["function"]), *peers]

    def share(key: tuple[str, tuple], times: dict[str, float]) -> str:
        return f"{limit_seconds(*key, flop_rate, bandwidth) / times['function']:.0%}"

    columns = ["Operation", "Shape", "Ours, ms", "Eager, ms", "`torch.compile`, ms"]
    return {
        "machine": f"{machine['cpu']}, {machine['kernels']}; Python {machine['python']}, torch {machine['torch']}. "
        f"Matrix products ran at {rate['onednn'] / 1e9:.0f} GFLOP/s in oneDNN and {rate['blas'] / 1e9:.0f} in "
        f"`torch.mm`, and memory at {rate['copy'] / 1e9:.0f} GB/s for a copy and {rate['scale'] / 1e9:.0f} in place.",
        "headline": table(
            [*columns, "Module against the faster peer", "Share of the limit"],
            [
                [*label(*key), *against_peers(times), f"{speedup(times, 'module'):.1f}×", share(key, times)]
                for key, times in headline.items()
            ],
        ),
        "neighbours": table(
            columns, [[*label(*key), *against_peers(times)] for key, times in by_shape(cases, "neighbour").items()]
        ),
        "libraries": table(
            ["Rows a side", "Our module", "Eager", "`torch.compile`", *(f"{n} {machine[n]}" for n in MMD_LIBRARIES)],
            [
                [f"{shape[0]:,}"]
                + [ms(times[n]) if n in times else "too large" for n in ["module", "eager", "compiled", *MMD_LIBRARIES]]
                for (operation, shape), times in headline.items()
                if operation == "mmd"
            ],
        ),
        "memory": table(
            ["Operation", "Shape", "Ours, MB", "Eager, MB", "`torch.compile`, MB", "Two threads against one"],
            [
                [
                    *label(*key),
                    *(f"{sizes[name]:,.0f}" for name in ("function", "eager", "compiled")),
                    f"{by_shape(cases, 'one thread')[key]['function'] / headline[key]['function']:.2f}×",
                ]
                for key, sizes in by_shape(cases, "headline", "megabytes").items()
            ],
        ),
    }


def sweep_table(cases: list[dict]) -> str:
    rows = []
    for operation, workload in SWEPT.items():
        own = [case for case in cases if case["operation"] == operation]
        worst = min(own, key=lambda case: case["ratio"])
        where = f"{label(operation, worst['shape'])[1]}, {worst['dtype']}, {ms(worst['seconds'])} ms"
        median, slower = statistics.median(case["ratio"] for case in own), sum(case["ratio"] < 1 for case in own)
        rows.append([workload.title, f"{median:.1f}×", f"{slower} of {len(own)}", f"{worst['ratio']:.2f}×", where])
    return table(["Operation", "Median", "Slower than eager", "Worst", "At"], rows)


def main() -> None:
    if len(sys.argv) > 1:
        keep(Path(sys.argv[1]))
    machine, *cases = read(RESULTS / "kernels.jsonl")
    sweep = [case for path in sorted(RESULTS.glob("sweep-*.jsonl")) for case in read(path)]
    fill_page(DOCS / "benchmarks.md", {**kernel_tables(machine, cases), "sweep": sweep_table(sweep)})
    speedups = {tuple(label(*key)): speedup(times) for key, times in by_shape(cases, "headline").items()}
    plot_speedups(speedups, f"{machine['cpu']}, {machine['kernels']}", DOCS / "images" / "speedups.png")
    growth = {(WORKLOADS[name].title, shape): times for (name, shape), times in by_shape(cases, "growth").items()}
    plot_growth(growth, DOCS / "images" / "growth.png")


if __name__ == "__main__":
    main()
