"""Which GPU a process takes, with torch's view of the GPUs mocked."""

import pytest
import torch

from pdavi_fast.ranks import pick_device


def see(monkeypatch, *, count, current=0, local_rank=None):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank is not None:
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))


@pytest.mark.parametrize(
    ("process", "index"),
    [
        pytest.param({"count": 4}, 0, id="alone"),
        pytest.param({"count": 4, "current": 2}, 2, id="mp.spawn and set_device"),
        pytest.param({"count": 4, "local_rank": 3}, 3, id="torchrun"),
        pytest.param({"count": 4, "current": 3, "local_rank": 1}, 3, id="torchrun and set_device"),
        pytest.param({"count": 1, "local_rank": 3}, 0, id="one visible GPU a task"),
    ],
)
def test_a_process_takes_its_own_gpu_unless_one_is_named(monkeypatch, process, index):
    see(monkeypatch, **process)
    assert pick_device() == pick_device("cuda") == torch.device("cuda", index)
    assert pick_device("cuda:0") == torch.device("cuda", 0)


@pytest.mark.parametrize(("count", "name"), [(0, "cuda"), (2, "cuda"), (1, "cuda:1")])
def test_a_gpu_that_is_not_there_is_refused(monkeypatch, count, name):
    see(monkeypatch, count=count, local_rank=2)
    with pytest.raises(ValueError, match=f"torch sees {count} GPUs"):
        pick_device(name)
