"""Names that pickles and exported programs of released versions contain."""

import pkgutil

import pytest
import torch

import pdavi_fast  # noqa: F401 (registers the operators)


@pytest.mark.parametrize(
    "schema",
    [
        "bilinear(Tensor features, Tensor probabilities, Tensor weight) -> Tensor",
        "bilinear_backward(Tensor grad, Tensor features, Tensor probabilities, Tensor weight) -> (Tensor, Tensor)",
        "correlation_alignment(Tensor x, Tensor y, bool with_gradient) -> (Tensor, Tensor)",
        "spectral_penalty(Tensor x, Tensor y, bool with_gradient) -> (Tensor, Tensor)",
    ],
    ids=lambda schema: schema.partition("(")[0],
)
def test_released_operator_schema_is_unchanged(schema):
    assert str(getattr(torch.ops.pdavi_fast, schema.partition("(")[0]).default._schema) == f"pdavi_fast::{schema}"


@pytest.mark.parametrize(
    "path",
    [
        "checkpoints:PlainList",
        "group_loss:_HeldGroup",
        "headless:GlobalPool",
        "headless:StoredHead",
        "row_weights:ClassGroups",
    ],
)
def test_internal_class_in_released_pickles_is_importable(path):
    assert isinstance(pkgutil.resolve_name(f"pdavi_fast.modules.{path}"), type)
