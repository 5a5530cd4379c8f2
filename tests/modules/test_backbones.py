"""`Classifier` and `ImageClassifier` with timm and torchvision models, and with channels-last outputs."""

import copy
import pickle

import pytest
import torch
from torch import nn

from pdavi_fast import Classifier
from pdavi_fast.alignment import dann, mdd
from pdavi_fast.modules.headless import GlobalPool
from tests.support import assert_same_bits, assert_within

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")


def assert_feature_width_is_correct(build_backbone, input_size=None):
    """Run on the meta device in training mode, where auxiliary heads are active."""
    with torch.device("meta"), torch.no_grad():
        backbone = build_backbone()
        keys = list(backbone.state_dict())
        classifier = Classifier(backbone, 5).to("meta")
        logits, features = classifier(torch.empty(2, *(input_size or backbone.pretrained_cfg["input_size"])))
    assert (logits.shape, features.shape) == ((2, 5), (2, classifier.features_dim))
    assert list(backbone.state_dict()) == keys


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("coat_lite_tiny", {}),  # has an `out_features` that is not a width
        ("crossvit_9_240", {}),  # has one head for each branch
        ("crossvit_9_240", {"num_classes": 0}),
        ("efficientvit_m0", {"num_classes": 0}),  # `get_classifier()` raises AttributeError
        ("volo_d1_224", {}),  # adds the output of an auxiliary head
        ("test_resnet", {"num_classes": 0, "global_pool": "catavgmax"}),
        ("test_vit", {"num_classes": 0, "global_pool": ""}),
    ],
    ids=str,
)
def test_classifier_infers_width_of_timm_model(name, options):
    assert_feature_width_is_correct(lambda: timm.create_model(name, **options))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_classes": 0}], ids=str)
@pytest.mark.parametrize("family", [family for family in timm.list_modules() if timm.list_models(module=family)])
def test_classifier_infers_width_of_every_timm_family(family, options):
    names = timm.list_models(module=family)
    name = min(names, key=lambda name: not any(size in name for size in ("test", "tiny", "nano", "small")))
    assert_feature_width_is_correct(lambda: timm.create_model(name, **options))


TORCHVISION_MODELS = """alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5
    mobilenet_v2 mobilenet_v3_small resnet18 shufflenet_v2_x0_5 swin_t swin_v2_t vgg11 vit_b_32""".split()  # noqa: SIM905


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", ["squeezenet1_1", *(pytest.param(name, marks=pytest.mark.slow) for name in TORCHVISION_MODELS)]
)
def test_classifier_infers_width_of_torchvision_model(name):
    size = 299 if name == "inception_v3" else 224
    assert_feature_width_is_correct(lambda: torchvision.models.get_model(name), (3, size, size))


def build_swin(image_size, **options):
    """Return a model whose unpooled output is (n, image_size / 4, image_size / 4, 8)."""
    architecture = {"embed_dim": 8, "depths": (1,), "num_heads": (1,), "window_size": 4}
    return timm.models.SwinTransformer(image_size, **architecture, **options).eval()


@pytest.mark.parametrize("image_size", [16, 32], ids=["height differs from channels", "height equals channels"])
def test_classifiers_pool_spatial_axes_of_channels_last_output(image_size):
    backbone, images = build_swin(image_size, num_classes=0, global_pool=""), torch.randn(2, 3, image_size, image_size)
    expected = backbone(images).mean((1, 2))
    assert_within(Classifier(backbone, 5, head=nn.Identity()).eval()(images), expected, 1e-6)
    classifier = mdd.ImageClassifier(backbone, 5, bottleneck_dim=4, width=4).eval()
    assert_within(classifier(images), classifier.head(classifier.bottleneck[1:](expected)), 1e-6)


@pytest.mark.parametrize(
    ("shape", "spatial_axes"),
    [
        ((2, 6, 3, 4), (2, 3)),
        ((2, 3, 4, 6), (1, 2)),
        ((2, 6, 6, 6), (2, 3)),
        ((2, 3, 6), (1,)),
        ((2, 6, 3), (2,)),
        ((2, 6, 6), (1,)),
        ((2, 3, 4, 5, 6), (1, 2, 3)),
    ],
    ids=str,
)
def test_classifier_finds_channel_axis_from_out_features(shape, spatial_axes):
    backbone, x = nn.Identity(), torch.randn(shape)
    backbone.out_features = 6
    assert_within(Classifier(backbone, 5, head=nn.Identity()).eval()(x), x.mean(spatial_axes), 1e-6)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_global_pool_supports_script_and_export_with_dynamic_size():
    pool, x = GlobalPool(feature_width=6), torch.randn(2, 6, 3, 6)
    exported = torch.export.export(pool, (torch.randn(2, 6, 3, 4),), dynamic_shapes=[{3: torch.export.Dim("width")}])
    for converted in (torch.jit.script(pool), exported.module()):
        assert_within(converted(x), x.mean((2, 3)), 1e-6)


def test_global_pool_pickled_without_layout_is_channels_first():
    pool, x = GlobalPool(), torch.randn(2, 3, 4, 5)
    del pool.feature_width, pool.channels_last  # as in 0.2.0
    assert_within(pickle.loads(pickle.dumps(pool))(x), x.mean((2, 3)), 1e-6)


def test_classifier_of_multi_branch_model_uses_pre_logits_and_leaves_model_unchanged():
    architecture = {"patch_size": (4, 8), "embed_dim": (4, 8), "depth": ((1, 1, 0),), "num_heads": (1, 1)}
    backbone, images = timm.models.CrossVit(16, **architecture).eval(), torch.randn(2, 3, 16, 16)
    logits = backbone(images)
    classifier = copy.deepcopy(Classifier(backbone, 5, head=nn.Identity())).eval()
    assert_same_bits(classifier(images), backbone.forward_head(backbone.forward_features(images), pre_logits=True))
    assert_same_bits(backbone(images), logits)


def test_classifier_disables_tuple_output_of_distilled_training():
    backbone = timm.models.VisionTransformerDistilled(img_size=16, embed_dim=8, depth=1, num_heads=1)
    backbone.set_distilled_training()
    assert Classifier(backbone, 5)(torch.randn(2, 3, 16, 16))[1].shape == (2, 8)
    assert backbone.distilled_training


def test_classifier_removes_head_of_compiled_model():
    backbone, images = build_swin(16), torch.randn(2, 3, 16, 16)
    classifier = dann.ImageClassifier(torch.compile(backbone, backend="eager"), 5).eval()
    with torch.compiler.set_stance("force_eager"):
        assert_same_bits(classifier.backbone(images), Classifier(backbone, 5).backbone(images))
        assert classifier(images).shape == (2, 5)
