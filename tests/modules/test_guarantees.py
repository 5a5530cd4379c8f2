"""What holds for every module."""

import copy
import pickle
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import pdavi_fast
from pdavi_fast import (
    CenterSimilarity,
    CrossEntropyEntropyLoss,
    CrossEntropyLoss,
    DomainAdversarialLoss,
    DomainDiscriminator,
    GaussianKernel,
    GradientReverseLayer,
    LocalMaximumMeanDiscrepancy,
    WarmStartGradientReverseLayer,
)
from pdavi_fast import JointMultipleKernelMaximumMeanDiscrepancy as JMMD
from pdavi_fast import MultipleKernelMaximumMeanDiscrepancy as MKMMD
from pdavi_fast.adaptation import Theta
from tests.support import (
    GRADIENT_BOUND,
    assert_all_within,
    assert_same_bits,
    compiling_allowed,
    evaluate,
    labelled_logits,
    leaves,
    short,
    two_samples,
)

WIDTH = 5


def one(rows):
    return [torch.randn(rows, WIDTH)]


def two(rows):
    return two_samples(rows, rows + 2, WIDTH)


def labelled(rows):
    return labelled_logits(rows, WIDTH)


def by_class(rows):
    return [*two(rows), torch.arange(rows) % 3, torch.randn(rows + 2, 3).softmax(1)]


def kernels():
    return [GaussianKernel(alpha=0.5), GaussianKernel(), GaussianKernel(2.0, track_running_stats=False)]


def warm_start():
    return WarmStartGradientReverseLayer(lo=0.1, max_iters=5, auto_step=True)


class Layers(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.loss = JMMD([kernels(), [GaussianKernel()]], **options)

    def forward(self, x, y):
        return self.loss((x, x.softmax(1)), (y, y.softmax(1)))


class Conditional(nn.Module):
    def __init__(self, columns=WIDTH * WIDTH, **options):
        super().__init__()
        network = nn.Sequential(nn.Linear(columns, 4), nn.Tanh(), nn.Linear(4, 1), nn.Sigmoid())
        self.loss = pdavi_fast.ConditionalDomainAdversarialLoss(network, entropy_conditioning=True, **options)
        self.loss.grl.iter_num = 500

    def forward(self, x, y):
        return self.loss(x, x, y, y)


class Disparity(pdavi_fast.ClassificationMarginDisparityDiscrepancy):
    def forward(self, x, y):
        return super().forward(x, x.flip(1), y, y.flip(1))


MODULES = {
    "kernel": (GaussianKernel, one),
    "learned kernel": (lambda: GaussianKernel(nn.Parameter(torch.tensor(2.0)), False), one),
    "mk-mmd": (lambda: MKMMD(kernels()), two),
    "linear mk-mmd": (lambda: MKMMD(kernels(), linear=True), two),
    "general mk-mmd": (lambda: MKMMD([GaussianKernel(), pdavi_fast.gaussian_kernel]), two),
    "jmmd": (lambda: Layers(linear=False, thetas=[Theta(WIDTH), Theta(WIDTH)]), two),
    "linear jmmd": (Layers, two),
    "lmmd": (lambda: LocalMaximumMeanDiscrepancy(kernels()), by_class),
    "reversal": (GradientReverseLayer, one),
    "warm start": (warm_start, one),
    "adversarial": (lambda: DomainAdversarialLoss(DomainDiscriminator(WIDTH, 8), grl=warm_start()), two),
    "two logits": (lambda: DomainAdversarialLoss(nn.Linear(WIDTH, 2), grl=warm_start(), sigmoid=False), two),
    "cdan": (lambda: Conditional(), two),
    "randomized cdan": (lambda: Conditional(8, randomized=True, num_classes=5, features_dim=5, randomized_dim=8), two),
    "coral": (pdavi_fast.CorrelationAlignmentLoss, two),
    "bsp": (pdavi_fast.BatchSpectralPenalizationLoss, two),
    "mcc": (lambda: pdavi_fast.MinimumClassConfusionLoss(2.5), one),
    "afn": (lambda: pdavi_fast.AdaptiveFeatureNorm(1.0), one),
    "mdd": (Disparity, two),
    "similarity": (lambda: CenterSimilarity(torch.randn(3, WIDTH)), one),
    "cross-entropy": (lambda: CrossEntropyLoss([1, 2, 3, 4, 5], label_smoothing=0.1), labelled),
    "cross-entropy + entropy": (lambda: CrossEntropyEntropyLoss([1, 2, 3, 4, 5], 0.2), labelled),
}
every_module = pytest.mark.parametrize(("build", "inputs"), MODULES.values(), ids=MODULES)


def state(module):
    """What a call leaves behind."""
    shown = ("sigma_square", "domain_discriminator_accuracy")
    return [*module.buffers(), *(getattr(m, name) for m in module.modules() for name in shown if hasattr(m, name))]


def results(module, inputs, call=None):
    values, gradients = evaluate(module if call is None else call, leaves(inputs))
    return [*values, *gradients, *state(module)]


@every_module
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"])
def test_a_copy_of_a_used_module_goes_its_own_way(build, inputs, clone):
    module = build()
    results(module, inputs(7))
    twin = clone(module)
    before = [tensor.clone() for tensor in state(twin)]
    assert_same_bits(before, state(module))
    batch = inputs(6)
    expected = results(module, batch)
    assert_same_bits(state(twin), before)
    assert_same_bits(results(twin, batch), expected)


def assert_compiles_once(module, inputs, sizes, **options):
    torch.compiler.reset()
    twin = copy.deepcopy(module)
    compiled = torch.compile(twin, fullgraph=True, **options)
    for call, rows in enumerate(sizes):
        batch = inputs(rows)
        with compiling_allowed(call == 0):
            assert_all_within(results(twin, batch, compiled), results(module, batch), 1e-4)


VARIANTS = ("learned kernel", "general mk-mmd", "linear jmmd", "two logits", "randomized cdan")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in VARIANTS else name for name in MODULES]
)
def test_compiles_once_for_all_steps_and_batch_sizes(name):
    build, inputs = MODULES[name]
    assert_compiles_once(build(), inputs, [7, 12, 9, 30], backend="aot_eager", dynamic=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["warm start", "adversarial", "mk-mmd"])
def test_compiles_once_for_20_steps(name, backend):
    build, inputs = MODULES[name]
    assert_compiles_once(build(), inputs, [8] * 20, backend=backend)


def test_saturated_discriminator_compiled_alone_or_with_its_loss():
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True}
    network = nn.Sequential(nn.Sigmoid())
    inner, outer = DomainAdversarialLoss(torch.compile(network, **options)), DomainAdversarialLoss(network)
    for loss in (inner, torch.compile(outer, **options)):
        assert loss(torch.tensor([[-30.0]]), torch.tensor([[30.0]])) == 30


@every_module
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=short)
def test_dtypes(build, inputs, dtype):
    module, batch = build().to(dtype).eval(), leaves(inputs(9), dtype=dtype)
    expected = evaluate(copy.deepcopy(module).double(), leaves(batch, dtype=torch.float64))
    values, gradients = evaluate(module, batch)
    assert values[0].dim() > 0 or values[0].dtype == torch.promote_types(dtype, torch.float32)
    assert_all_within(values + gradients, expected[0] + expected[1], 4 * GRADIENT_BOUND[dtype])


@every_module
def test_autocast_with_one_input_in_bfloat16(build, inputs):
    module = build().eval()
    first, *rest = leaves(inputs(9))
    expected = evaluate(copy.deepcopy(module), [first.bfloat16().float(), *rest])
    with torch.autocast("cpu", torch.bfloat16):
        values, gradients = evaluate(module, [first.bfloat16(), *rest])
    assert values[0].dim() > 0 or values[0].dtype == torch.float32
    assert_all_within(values + gradients, expected[0] + expected[1], 4 * GRADIENT_BOUND[torch.bfloat16])


@every_module
def test_no_value_is_read_on_the_host(build, inputs):
    module, batch = build(), inputs(7)
    on_meta = results(copy.deepcopy(module).to("meta"), leaves(batch, "meta"))  # any read of these raises
    assert [tensor.shape for tensor in on_meta] == [tensor.shape for tensor in results(module, batch)]


@pytest.mark.parametrize("linear", [False, True])
def test_second_derivatives(linear):
    loss = JMMD([[GaussianKernel(2.0, False), GaussianKernel(1.0, False)], [GaussianKernel(1.5, False)]], linear)
    inputs = leaves([*two_samples(3, 4, 2), *two_samples(3, 4, 1)], dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda *z: loss(z[::2], z[1::2]), inputs, fast_mode=True)


@pytest.mark.parametrize(
    "path",
    [
        "modules.entropy:entropy",
        "alignment.dan:MultipleKernelMaximumMeanDiscrepancy",
        "alignment.jan:JointMultipleKernelMaximumMeanDiscrepancy",
        "alignment.dann:DomainAdversarialLoss",
    ],
)
def test_tllib_import_paths(path):
    assert pkgutil.resolve_name(f"pdavi_fast.{path}") is getattr(pdavi_fast, path.partition(":")[2])


@pytest.mark.parametrize(("seed_count", "min_gain"), [(1, 0), pytest.param(3, 5, marks=pytest.mark.slow)])
def test_the_example_adapts_with_every_method(seed_count, min_gain):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dan_jan_dann.py"))["main"]
    runs = [main(seed=seed) for seed in range(seed_count)]  # rounding moves an adversarial run by several points
    accuracies = {method: sum(run[method] for run in runs) / len(runs) for method in runs[0]}
    baseline = accuracies.pop("source only")
    assert len(accuracies) == 3
    assert min(accuracies.values()) > baseline + min_gain
