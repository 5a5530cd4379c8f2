"""Wrote the files beside it. It runs under pdavi_fast 0.1.0 only, from this folder; the data is synthetic."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from pdavi_fast.train.checkpoints import Checkpoints
from torch import nn

from pdavi_fast import PartialAdapter, Settings
from pdavi_fast.cli import main
from pdavi_fast.method import AdaptationModel

random = np.random.default_rng(0)
names, centres = np.array(["ant", "bee", "cat", "dog", "eel"]), 1.3 * random.normal(size=(5, 8))
labels, truth = np.arange(150) % 5, np.arange(90) % 3
source, target = ((centres[y] + random.normal(size=(len(y), 8))).astype(np.float32) for y in (labels, truth))
target += 0.6
np.savez("source.npz", features=source, labels=names[labels])
np.savez("target.npz", features=target, labels=names[truth])


def stopping_at(stop):
    after_step = AdaptationModel.after_step

    def interrupting(model, step):
        after_step(model, step)
        if step == stop:
            signal.raise_signal(signal.SIGINT)

    return mock.patch.object(AdaptationModel, "after_step", interrupting)


def train(out, stop=None, **settings):
    recipe = {"source": "source.npz", "target": "target.npz", "settings": {"steps": 150, "latent_size": 4} | settings}
    Path("like.json").write_text(json.dumps({"format_version": 1, "recipe": recipe}))
    with stopping_at(stop):
        main(["train", "--like", "like.json", "--out", out])
    Path("like.json").unlink()
    Path(out, "report.html").unlink(missing_ok=True)
    record = Path(out, "run.json")
    record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))


train("finished")
train("in_warm_up", stop=5, steps=None)
train("adapting", stop=75)
train("literal", stop=75, temperature=1.0, refine=False, select=False, ramp=False, mmd_weight=0.5)
train("unbroken", temperature=1.0, refine=False, select=False, ramp=False, mmd_weight=0.5)
Path("unbroken/predictions.csv").rename("literal.csv")
shutil.rmtree("unbroken")

torch.manual_seed(0)
backbone = nn.Linear(8, 8)
options = {"backbone": backbone, "fine_tune": True, "backbone_learning_rate": 1e-3}
tuned = PartialAdapter(0, Settings(steps=60, latent_size=4), **options).fit(source, names[labels], target)
tuned.save("fine_tuned")
with stopping_at(40), suppress(KeyboardInterrupt):
    checkpoints = Checkpoints(Path("fine_tuned/checkpoints"), 1000)
    PartialAdapter(**tuned.get_params(deep=False)).fit(
        source, names[labels], target, recorder=lambda *_: (checkpoints, None)
    )

models = {"finished": PartialAdapter.load("finished"), "fine_tuned": tuned}
np.savez(
    "probabilities.npz",
    **{
        name: [model.predict_proba(target, source_only=only) for only in (False, True)]
        for name, model in models.items()
    },
)
