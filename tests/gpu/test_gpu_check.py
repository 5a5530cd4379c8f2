"""`make gpu-check` outlives a contender that hangs or fails, and judges the goals by what it measured."""

import math
import threading
import time

import pytest

from bench.gpu_cases import CASES, Ahead, Case, Under, Within
from bench.gpu_contenders import COMPILED, DEFAULT, EAGER, EMPTY, TF32, Contender
from bench.gpu_report import judge, sections
from bench.gpu_timings import Timings


def hanging(_):
    return lambda x: threading.Event().wait()


def failing(_):
    return lambda x: x[len(x)]


def a_tenth_off(workload):
    return lambda x: 1.1 * workload.peer(x)


def test_the_table_goes_on_past_contenders_that_hang_or_fail(tmp_path):
    hangs, fails, wrong = (Contender(build.__name__, build) for build in (hanging, failing, a_tenth_off))
    right = Contender("right", backend="torch")  # which compiles nothing, so that a short limit does for it
    case = Case("gaussian_kernel", (9, 4), (hangs, fails, wrong, right))
    with Timings([case], processes=1, warm_limit=5, timed_limit=60, log=tmp_path / "log") as timings:
        timings.warm(deadline=time.monotonic() + 300)
        timings.time(deadline=time.monotonic() + 300)
    row = timings.rows[case]
    assert row[hangs] == {"problem": "killed after 5 s"}
    assert row[fails] == {"problem": "failed: IndexError"}
    assert "out of bounds" in (tmp_path / "log").read_text()
    assert [row[wrong]["value_error"], row[wrong]["gradient_error"]] == pytest.approx([0.1, 0.1], rel=1e-3)
    assert 0 < row[right]["gradient_error"] < 1e-5
    assert {"kernel", "wall", "launches"} < row[right].keys()
    assert "killed after 5 s" in "".join(sections(timings.rows, timings.rates))


def verdict(goal, **changes):
    row = {
        DEFAULT: {"kernel": 1, "wall": 3, "memory": 5e8, "gradient_error": 2e-5},
        EAGER: {"kernel": 9, "gradient_error": 1e-6},
        COMPILED: {"kernel": 5, "gradient_error": 9e-5},
        TF32: {"kernel": 2, "gradient_error": 3e-4},
        EMPTY: {"kernel": 0.1, "wall": 2},
    }
    row |= {contender: changes[contender.name] for contender in row if contender.name in changes}
    return judge(Case("mmd", (8, 8), tuple(row)), goal, row)[1:]


def test_the_rival_is_the_fastest_peer_of_equal_accuracy():
    assert verdict(Ahead(4)) == ("5.00× (compiled)", "met")
    assert verdict(Ahead(6)) == ("5.00× (compiled)", "**missed**")
    assert verdict(Ahead(6), compiled={"kernel": 5, "value_error": math.inf}) == ("9.00× (eager)", "met")
    assert verdict(Ahead(3, TF32)) == ("2.00×", "**missed**")


def test_limits_and_floors():
    goals = [Under(1e9, "memory"), Under(0.3, "kernel"), Within(1.5, EMPTY), Within(1.4, EMPTY)]
    assert [verdict(goal)[1] for goal in goals] == ["met", "**missed**", "met", "**missed**"]


def test_no_goal_is_simply_met_by_a_wrong_result_or_an_absent_peer():
    assert verdict(Ahead(1), default={"kernel": 1, "value_error": 1e-3})[1] == "**missed**: inaccurate"
    assert verdict(Ahead(6), compiled={"problem": "out of memory"})[1] == "met, without compiled"
    assert verdict(Ahead(1), default={})[1] == "not measured"


def test_the_report_can_be_written_before_any_result():
    rows = {case: {contender: {} for contender in case.contenders} for case in CASES}
    assert "".join(sections(rows, None)).count("not measured") == sum(len(case.goals) for case in CASES)
    assert all(getattr(goal, "rival", None) in (None, *case.contenders) for case in CASES for goal in case.goals)
