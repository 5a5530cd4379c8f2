import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from pdavi_fast.storage.outputs import RUN_FILES, FolderClaim
from tests.cli.runs import at_step, results, spoil, stop_at
from tests.train.samples import COLOURS, blobs, write_backbone, write_images

pytestmark = pytest.mark.usefixtures("no_report")

TRAIN = "train source.npz target.npz --steps 60 --checkpoint-every 0"


def checkpoints():
    return sorted(Path("run/checkpoints").glob("step-*"))


def interrupt(cli, line, step):
    stop_at(cli, f"{line} --out run --resume", step)
    assert not Path("run/predictions.csv").exists()


def test_ctrl_c_saves_and_resuming_gives_the_same_bytes(cli):
    cli(TRAIN, "--out", "unbroken")
    for step in (2, 33, 59):
        interrupt(cli, TRAIN, step)
        assert int(checkpoints()[-1].stem.removeprefix("step-")) > step
    cli("train --out run --resume")
    assert results("run") == results("unbroken")


def test_fine_tuning_resumes_to_the_same_bytes(cli, tmp_path):
    write_images(tmp_path / "a", list(COLOURS), 3)
    line = f"train a a --backbone {write_backbone(tmp_path / 'net')} --fine-tune --steps 12 --batch-size 4"
    cli(line, "--out", "unbroken")
    interrupt(cli, line, 9)
    cli(line, "--out", "run", "--resume")
    assert results("run") == results("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("kills", [1, 12])
def test_resuming_after_kills_gives_the_same_bytes(cli, kills):
    line = f"{TRAIN} --steps {200 * kills}"
    cli(line, "--out", "unbroken")
    for delay in np.random.default_rng(0).uniform(0, 0.05, kills):
        seen = checkpoints()
        process = subprocess.Popen([sys.executable, "-m", "pdavi_fast", *line.split(), "--out", "run", "--resume"])
        while checkpoints() == seen and process.poll() is None:
            time.sleep(0.005)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    cli(line, "--out", "run", "--resume")
    assert results("run") == results("unbroken")


def test_a_truncated_checkpoint_is_named_and_the_one_before_serves(cli):
    cli(TRAIN, "--out", "run")
    expected, (earlier, newest) = results("run"), checkpoints()
    os.truncate(newest, newest.stat().st_size // 2)
    error = cli(TRAIN, "--out", "run", "--resume", ok=False).error
    assert f"{newest}: cannot be read as a complete" in error
    assert earlier.name in error
    newest.unlink()
    cli(TRAIN, "--out", "run", "--resume")
    assert results("run") == expected


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(cli):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cli(TRAIN, "--out", "unbroken")
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 45, lambda _: patch.setattr(os, "fsync", full))
        error = cli(TRAIN, "--out", "run", ok=False).error
    assert error.endswith(".safetensors: No space left on device")
    assert sorted(Path("run/checkpoints").iterdir()) == checkpoints() != []
    cli(TRAIN, "--out", "run", "--resume")
    assert results("run") == results("unbroken")


def test_divergence_stops_the_run_before_it_is_saved(cli):
    cli(TRAIN, "--out", "unbroken")
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 39, spoil)
        assert "training diverged" in cli(TRAIN, "--out", "run", ok=False).error
    cli(TRAIN, "--out", "run", "--resume")
    assert results("run") == results("unbroken")


def test_changed_data_or_settings_cannot_resume(cli):
    interrupt(cli, TRAIN, 2)
    saved, task = checkpoints()[-1].read_bytes(), blobs()
    assert "seed 0, not 1" in cli(TRAIN, "--out", "run", "--resume", "--seed", 1, ok=False).error
    task.target[-1, -1] += 1e-3
    np.savez("target.npz", features=task.target)
    assert "target.npz: its features have changed" in cli(TRAIN, "--out", "run", "--resume", ok=False).error
    np.savez("source.npz", features=task.source, labels=task.labels[::-1])
    assert "source.npz: its labels have changed" in cli(TRAIN, "--out", "run", "--resume", ok=False).error
    assert checkpoints()[-1].read_bytes() == saved


def torchrun(line, program="-m pdavi_fast"):
    launch = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 {program}"
    command, environment = [sys.executable, *f"{launch} {line} --device cpu".split()], {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_torchrun_replaces_a_run_with_one_run(cli):
    cli(TRAIN, "--out", "run")
    result = torchrun(f"{TRAIN} --steps 30 --out run --overwrite")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Target accuracy") == 1
    assert '"processes": 2' in Path("run/run.json").read_text()
    cli("predict run target.npz --out again.csv")
    assert Path("again.csv").read_bytes() == Path("run/predictions.csv").read_bytes()


THREADS_LEFT = """
from pathlib import Path
from pdavi_fast.cli import main

main()
print("threads:", *(name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.slow
def test_the_groups_threads_end_before_python_does(cli):
    Path("threads.py").write_text(THREADS_LEFT)
    printed = torchrun(f"{TRAIN} --steps 20 --out run", "threads.py").stdout
    assert (printed.count("threads:"), printed.count("Target accuracy"), printed.count("gloo")) == (2, 1, 0)


@pytest.mark.slow
def test_every_rank_stops_with_the_reason_when_the_folder_is_taken(cli):
    with FolderClaim(Path("run"), RUN_FILES).held():
        errors = torchrun(f"{TRAIN} --out run").stderr
    assert "error: run: another process is writing it" in errors
    assert "Connection" not in errors


# SIGTERM reaches the loader's workers too, as it does from a scheduler.
SIGNALLED = """
import os, subprocess, sys, time
from dataclasses import replace
from pdavi_fast.backbones import embedding
from pdavi_fast.cli import main
from pdavi_fast.method import AdaptationModel

indexed, before_step = embedding.indexed_images, AdaptationModel.before_step
embedding.indexed_images = lambda *arguments: replace(indexed(*arguments), workers=2)

def signalled(model, step, streams):
    if step == 4:
        # From outside the group: torch's workers leave quietly if their parent sends it.
        subprocess.run(f"kill -TERM -{os.getpid()}", shell=True, start_new_session=True, check=True)
        time.sleep(1)  # a worker's end would be noticed by now
    before_step(model, step, streams)

AdaptationModel.before_step = signalled
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_sigterm_to_the_whole_process_group_saves_a_checkpoint(cli, tmp_path):
    write_images(tmp_path / "a", list(COLOURS), 3)
    line = f"train a a --backbone {write_backbone(tmp_path / 'net')} --fine-tune --steps 12 --batch-size 4"
    command = [sys.executable, "-c", SIGNALLED, *line.split(), "--out", "run"]
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=300)
    assert result.returncode == 130, result.stderr
    assert "Traceback" not in result.stderr
    assert [path.name for path in checkpoints()] == ["step-000000005.safetensors"]
