"""The defaults on real data. bench/adaptation has the full evaluation."""

import os
from pathlib import Path

import numpy as np
import pytest

from bench.adaptation.evaluate import measure
from bench.adaptation.tasks import all_tasks, disjoint_tasks
from pdavi_fast import PartialAdapter, Settings

OFFICE31 = os.environ.get("PDAVI_FAST_OFFICE31")


def test_digits_gain():
    task = next(task for task in all_tasks(Path(), {}) if (task.suite, task.name) == ("digits", "M→U 0-4"))
    found = measure(task, Settings(), seed=0)
    assert found["accuracy"] > found["source_only"] + 5
    assert found["absent_weight"] < 0.2


@pytest.mark.slow
def test_bfloat16_is_within_a_point_of_float32():
    task = next(task for task in all_tasks(Path(), {}) if (task.suite, task.name) == ("digits", "M→U 0-4"))
    source, target = task.load()
    single, half = (PartialAdapter(bfloat16=on).fit(*source, target[0]).score(*target) for on in (False, True))
    assert half > single - 0.01


@pytest.mark.skipif(not OFFICE31, reason="PDAVI_FAST_OFFICE31 does not name the folder of Office-31's features")
def test_office31_standard_tasks():
    tasks = [task for task in all_tasks(Path(OFFICE31), {}) if task.suite == "standard"]
    found = [measure(task, Settings(), seed=0) for task in tasks]
    assert np.mean([one["accuracy"] for one in found]) >= 98
    assert np.mean([one["absent_weight"] for one in found]) <= 0.2


@pytest.mark.skipif(not OFFICE31, reason="PDAVI_FAST_OFFICE31 does not name the folder of Office-31's features")
def test_office31_with_no_class_in_common_is_not_trusted():
    found = [measure(task, Settings(), seed=0) for task in disjoint_tasks(Path(OFFICE31))]
    assert not any(one["trusted"] for one in found)
    assert max(one["confidence"] for one in found) < 30
