import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from pdavi_fast.errors import InputError
from pdavi_fast.method import AdaptationModel, Verdict
from pdavi_fast.ranks import pick_device
from pdavi_fast.train.adapter import PartialAdapter
from tests.train.samples import NAMES, blobs

TASK = blobs()
SOURCE = TensorDataset(torch.tensor(TASK.source).view(-1, 3, 4), torch.tensor(NAMES.searchsorted(TASK.labels)))
TARGET = TensorDataset(torch.tensor(TASK.target).view(-1, 3, 4), torch.tensor(NAMES.searchsorted(TASK.target_labels)))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Tanh())


def fit(backbone, workers=0, trusted=True, **options):
    source, target = (DataLoader(side, 16, shuffle=True, num_workers=workers) for side in (SOURCE, TARGET))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AdaptationModel, "verdict", Verdict(trusted, 0, ""))
        return PartialAdapter(backbone=backbone, **{"steps": 24} | options).fit(source, None, target)


def test_a_frozen_module_is_the_same_as_its_features():
    device = pick_device()  # the fit's own, since a GPU and a CPU round differently
    backbone = network().eval().to(device)
    with torch.no_grad():
        source, target = (
            torch.cat([backbone(x.to(device)) for x in side.tensors[0].split(32)]) for side in (SOURCE, TARGET)
        )
    direct = PartialAdapter(steps=24).fit(source, SOURCE.tensors[1], target)
    assert np.array_equal(fit(network()).predict_proba(TARGET), direct.predict_proba(target))


@pytest.mark.parametrize("preset", ["default", "source-only"])
def test_fine_tuning_changes_a_copy_of_the_backbone_and_learns(tmp_path, preset):
    backbone = network()
    model = fit(backbone, settings=preset, steps=150, fine_tune=True, backbone_learning_rate=1e-3)
    assert torch.equal(backbone[1].weight, network()[1].weight)
    assert (model.backbone_[1].weight.cpu() - backbone[1].weight).abs().max() > 1e-3
    assert model.score(TARGET, TARGET.tensors[1]) > 0.9
    model.save(tmp_path)
    loaded = PartialAdapter.load(tmp_path, backbone=network(seed=1))
    for source_only in (False, True):
        probabilities = (each.predict_proba(TARGET.tensors[0], source_only=source_only) for each in (loaded, model))
        assert np.array_equal(*probabilities)
    with pytest.raises(InputError, match="needs a module"):
        PartialAdapter.load(tmp_path)


def test_an_untrusted_adaptation_gives_the_frozen_backbone_back():
    assert torch.equal(fit(network(), trusted=False, fine_tune=True).backbone_[1].weight.cpu(), network()[1].weight)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_workers_do_not_change_the_result():
    results = (fit(network(), workers, steps=6, fine_tune=True).predict_proba(TARGET) for workers in (0, 1))
    assert np.array_equal(*results)


def test_a_loader_of_a_subset_and_a_stream_give_only_their_own_rows():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(TARGET.tensors[0][:5])

    model = fit(network())
    expected = model.predict_proba(TARGET)[:5]
    for loader in (DataLoader(TARGET, 2, sampler=SubsetRandomSampler(range(5))), DataLoader(Stream(), 2)):
        np.testing.assert_allclose(model.predict_proba(loader), expected, atol=1e-5)
