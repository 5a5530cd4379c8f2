"""The cross-entropy modules and CenterSimilarity."""

import pytest
import torch
from torch import nn

from pdavi_fast import CenterSimilarity, CrossEntropyEntropyLoss, CrossEntropyLoss, reference
from tests.support import assert_all_within, assert_within, evaluate, labelled_logits, leaves, short, weights


def test_known_value_leaves_the_logits_alone(device):
    z = [[0.0, 1.0, 2.0], [1.0, 0.0, -1.0]]
    logits, target = leaves([torch.tensor(z), torch.tensor([2, 1])], device)
    loss = CrossEntropyLoss(weight=[1, 2, 3], label_smoothing=0.1).to(device)(logits, target)
    loss.backward()
    assert_within(loss, 0.8394538, absolute=3e-7)
    assert logits.tolist() == z


@pytest.mark.parametrize("shape", [(5,), (6, 5), (3, 5, 4), (2, 5, 3, 4), (2, 5, 1, 1, 3)], ids=short)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_loss_is_torchs(shape, reduction, soft):
    options = {"weight": weights(5), "reduction": reduction, "label_smoothing": 0.1}
    mine, theirs = CrossEntropyLoss(**options), nn.CrossEntropyLoss(**options)
    mine.load_state_dict(theirs.state_dict())
    logits, classes = torch.randn(shape), min(1, len(shape) - 1)
    target = torch.rand(shape).softmax(classes) if soft else torch.rand(shape).argmax(classes)
    if not soft:
        target.view(-1)[1::3] = -100
    for results in zip(*(evaluate(loss, leaves([logits, target])) for loss in (mine, theirs)), strict=True):
        assert_all_within(*results, 1e-5)


@pytest.mark.parametrize("target", [torch.zeros(2, 4, 3).long(), torch.zeros(24).long(), torch.zeros(2, 3, 4), [0, 1]])
def test_cross_entropy_loss_names_a_wrong_target(target):
    with pytest.raises((TypeError, ValueError), match="target must"):
        CrossEntropyLoss()(torch.randn(2, 5, 3, 4), target)


def test_cross_entropy_entropy_loss():
    logits, target = labelled_logits(9, 4)
    options = {"class_weight": weights(4), "entropy_weight": 0.2, "ignore_index": 1, "label_smoothing": 0.1}
    loss = CrossEntropyEntropyLoss(**options, reduction="sum")
    for per_call in ({}, {"sample_weight": weights(9), "entropy_weight": weights(9)}):
        expected = reference.cross_entropy_entropy(logits, target, **{**options, **per_call}, reduction="sum")
        assert_within(loss(logits, target, **per_call), expected, 1e-5)


def test_center_similarity_holds_or_learns_its_centres():
    x, centers = torch.randn(6, 4), torch.randn(3, 4)
    held, learned = CenterSimilarity(centers), CenterSimilarity(nn.Parameter(centers))
    assert list(held.state_dict()) == list(learned.state_dict()) == ["centers"]
    assert not list(held.parameters())
    exact = centers.double().requires_grad_()
    expected = 1 - reference.js_divergence(x.double(), exact) / reference.LN2
    assert_within(held(x), expected, absolute=5e-6)
    assert_all_within(
        *(torch.autograd.grad(y.sum(), c) for y, c in ((learned(x), learned.centers), (expected, exact))), 1e-4
    )


def test_center_similarity_spans_zero_to_one():
    similarity = CenterSimilarity(torch.eye(3), from_logits=False)(torch.eye(3))
    assert_within(similarity, torch.eye(3), absolute=2e-6)
    assert ((similarity >= 0) & (similarity <= 1)).all()
