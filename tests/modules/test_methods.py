"""TLlib's other methods against their formulas in plain torch."""

import pytest
import torch
from torch import nn

import pdavi_fast as pf
from pdavi_fast.adaptation import Theta
from pdavi_fast.alignment import dann, mdd
from pdavi_fast.ops.second_moments import compute_leading_eigenvector_by_squaring
from tests.ops.test_transforms import TRANSFORMS
from tests.support import assert_all_within, assert_same_bits, assert_within, evaluate, leaves, two_samples


def assert_agree(ours, formula, inputs):
    actual, expected = evaluate(ours, leaves(inputs)), evaluate(formula, leaves(inputs, dtype=torch.float64))
    assert_all_within(actual[0], expected[0], 1e-5)
    assert_all_within(actual[1], expected[1], 1e-4)


def coral(x, y):
    return (x.mean(0) - y.mean(0)).square().mean() + (x.T.cov() - y.T.cov()).square().mean()


def bsp(x, y):
    return torch.linalg.matrix_norm(x, 2) ** 2 + torch.linalg.matrix_norm(y, 2) ** 2


second_moments = pytest.mark.parametrize(
    ("loss", "formula"), [(pf.CorrelationAlignmentLoss(), coral), (pf.BatchSpectralPenalizationLoss(), bsp)]
)


@second_moments
def test_second_moments(loss, formula):
    for shape in [(6, 4, 64), (30, 20, 7), (40, 30, 600), (520, 40, 530)]:
        assert_agree(loss, formula, two_samples(*shape))
    assert torch.autograd.gradgradcheck(loss, leaves(two_samples(4, 3, 3), dtype=torch.float64), fast_mode=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
@second_moments
def test_second_moments_under_torch_func(loss, formula, transform):
    inputs = [side.double() for side in two_samples(5, 3, 4)]
    assert_all_within(*(TRANSFORMS[transform](function, inputs) for function in (loss, formula)), 1e-8)


@second_moments
def test_second_moments_of_each_batch(loss, formula):
    assert_agree(torch.func.vmap(loss), torch.func.vmap(formula), [torch.randn(2, 5, 4), torch.randn(2, 3, 4)])


def test_the_gpu_route_to_the_leading_eigenvector():
    x = torch.randn(20, 50)
    assert_within((compute_leading_eigenvector_by_squaring(x @ x.T) @ x).norm(), torch.linalg.matrix_norm(x, 2), 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("with_weights", [False, True])
def test_mdd(reduction, with_weights):
    weights = torch.rand(2, 9) if with_weights else torch.ones(2, 9)
    main_s, main_t = torch.randn(2, 9, 4)

    def formula(adversarial_s, adversarial_t):
        p_s = adversarial_s.softmax(1)[range(9), main_s.argmax(1)]
        p_t = adversarial_t.softmax(1)[range(9), main_t.argmax(1)]
        rows = 3 * weights[0] * p_s.log() + weights[1] * (1 - p_t + 1e-6).clamp_max(1).log()
        return rows if reduction == "none" else getattr(rows, reduction)()

    loss, given = pf.ClassificationMarginDisparityDiscrepancy(3, reduction), weights if with_weights else []
    for target in (torch.randn(9, 4), 16 * torch.eye(4)[main_t.argmax(1)]):  # the latter has 1 - p = 3e-7
        assert_agree(lambda s, t: loss(main_s, s, main_t, t, *given), formula, [torch.randn(9, 4), target])


def test_afn_lengthens_every_row():
    def formula(f):
        return (f.norm(dim=1) - f.norm(dim=1).detach() - 2).square().mean()

    assert_agree(pf.AdaptiveFeatureNorm(2), formula, [torch.randn(9, 4)])


def test_mcc():
    def formula(logits):
        p = (logits / 2).softmax(1)
        confusion = p.T @ (p * (1 + (p * p.log()).sum(1, keepdim=True).exp()).detach())
        return 1 - (confusion.diagonal() / confusion.sum(1)).mean()

    assert_agree(pf.MinimumClassConfusionLoss(2), formula, [3 * torch.randn(9, 4)])
    assert pf.MinimumClassConfusionLoss(2)(torch.tensor([[0.0, -1e4]])) == 0.5  # a class that no row predicts


def test_pada_updates_on_schedule():
    module = pf.AutomaticUpdateClassWeightModule(2, [(9 * torch.eye(3)[[0, 0, 1]], None)], nn.Identity(), 3, "cpu")
    for expected in ([1, 1, 1], [1, 0.5, 0]):
        module.step()
        assert_within(module.get_class_weight_for_cross_entropy_loss(), expected, 1e-6)


def test_iwan():
    weights = pf.ImportanceWeightModule(nn.Sigmoid()).get_importance_weight(torch.tensor([[-30.0], [0.0], [30.0]]))
    assert_within(weights, [[2], [1], [0]], 1e-4)
    sure = torch.tensor([[7.0], [8.0]])  # whose sigmoids are 1 in bfloat16
    weigh = pf.ImportanceWeightModule(nn.Sigmoid()).get_importance_weight
    assert_within(weigh(sure.bfloat16()), weigh(sure), 1e-3)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_whole_model_as_backbone(library):
    package = pytest.importorskip(library)
    backbone = package.create_model("resnet18") if library == "timm" else package.models.resnet18()
    images = torch.randn(2, 3, 32, 32)
    assert [part.shape for part in dann.ImageClassifier(backbone, 5)(images)] == [(2, 5), (2, 256)]
    assert backbone(images).shape == (2, 1000)


def test_mdd_resumes_and_takes_tllibs_checkpoint():
    saved, loaded = (mdd.ImageClassifier(nn.Linear(3, 4), 2, 4, 4) for _ in range(2))
    saved.step()
    state = dict(saved.state_dict())  # with no metadata, as from safetensors
    loaded.load_state_dict(state)
    del state["grl_layer.steps"]
    loaded.load_state_dict(state)
    assert loaded.grl_layer.iter_num == 1


def test_a_seed_draws_the_discriminators_last_layer_first():
    torch.manual_seed(0)
    expected = nn.Linear(8, 1).weight
    torch.manual_seed(0)
    assert_same_bits(pf.DomainDiscriminator(3, 8)[6][0].weight, expected)


def test_a_checkpoint_may_lack_a_plain_list_of_thetas():
    build = pf.JointMultipleKernelMaximumMeanDiscrepancy
    build([[pf.GaussianKernel()]], thetas=[Theta(3)]).load_state_dict({})
    with pytest.raises(RuntimeError, match="Missing key"):
        build([[pf.GaussianKernel()]], thetas=nn.ModuleList([Theta(3)])).load_state_dict({})


def test_a_warm_start_from_the_meta_device_starts_at_zero():
    with torch.device("meta"):
        layer = pf.WarmStartGradientReverseLayer()
    assert layer._apply(lambda tensor: torch.full_like(tensor, 7, device="cpu")).iter_num == 0
