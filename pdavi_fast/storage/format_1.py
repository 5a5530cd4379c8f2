"""What pdavi_fast 0.1.0 stored, as the present format has it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pdavi_fast.method import Settings, Sizes, Verdict
from pdavi_fast.method.confidence import Confidences
from pdavi_fast.method.preparation.feature_map import FeatureMap
from pdavi_fast.storage.formats import under

# Prefixes in an AdaptationModel's state dict, then and now.
_RENAMED = {
    "inputs.": "feature_map.",
    "objective.decoder.": "objective.reconstruction.decoder.",
    "objective.prior.": "objective.alignment.prior.",
    "objective.reversal.": "objective.adversarial.loss.grl.",
    "objective.discriminator.": "objective.adversarial.loss.domain_discriminator.",
    "labeller.pseudo_labels": "pseudo_labels",
    "labeller.class_weights": "class_weights",
    "labeller.anchor_labels": "selector.latest_labels",
    "labeller.first_labels": "selector.first_labels",
}
_PREDICTING = ("feature_map.", "selector.chosen.", "selector.source_only.", "confidences.", "class_weights")


def _layers(prefix: str, *names: object) -> list[str]:
    return [f"{prefix}{name}.{part}" for name in names for part in ("weight", "bias")]


# The optimiser's state was stored by position in this list, which a backbone's parameters followed.
_OPTIMISED = [
    "objective.predictor.encoder.linear.weight",
    *_layers("objective.predictor.", "encoder.hidden", "encoder.correction", "encoder.log_variance", "classifier"),
    *_layers("objective.", "decoder"),
    "objective.prior.mean",
    "objective.prior.log_variance",
    *_layers("objective.discriminator.", 0, 1, 3, 4, 6),
]


def upgraded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    literal = {} if settings["refine"] else {"absent_weight": 0.0}
    return {name: value for name, value in settings.items() if name != "ramp"} | literal


def planned_steps(sizes: Sizes, settings: Settings) -> int:
    """How many steps a run had, which its record left open unless they were given."""
    rows = max(sizes.source_rows, sizes.target_rows)
    batch_size = settings.batch_size or min(max(64 * max(rows // 8192, sizes.classes // 64), 64), 512)
    return settings.steps or min(max(4 * rows // batch_size, 450), 4000)


def upgraded_state_dict(state: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An `AdaptationModel`'s state dict, for a model whose own is `like`. Every labeller had all the buffers.

    What format 1 lacks keeps the value that a new model has, which leaves rows and probabilities as they were.
    """
    renamed = {_renamed(name): tensor for name, tensor in state.items()}
    return {**like} | {name: x for name, x in renamed.items() if name in like or not name.startswith("labeller.")}


def upgraded_model(
    description: dict[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A model held the whole state of training, from which its verdict followed."""
    feature_map = FeatureMap(description["sizes"]["features"], description["sizes"]["classes"])
    new = feature_map.state_dict(prefix="feature_map.")
    new |= Confidences(feature_map.width, feature_map.classes).state_dict(prefix="confidences.")
    state = upgraded_state_dict(under("model", tensors), like=new)
    selector = under("selector", state)
    verdict = _verdict(int(selector["chosen_step"]), int(selector["source_only_step"]), float(selector["kept"]))
    kept = {f"model.{name.removeprefix('selector.')}": state[name] for name in state if name.startswith(_PREDICTING)}
    backbones = {name: tensor for name, tensor in tensors.items() if not name.startswith("model.")}
    changes = {"settings": upgraded_settings(description["settings"]), "verdict": verdict._asdict()}
    return description | changes, kept | backbones


def upgraded_checkpoint(
    tensors: Mapping[str, Tensor], like: Mapping[str, Tensor], optimised: Sequence[str]
) -> dict[str, Tensor]:
    """`like` is the state dict of the run that resumes, and `optimised` names its parameters in order."""
    model = upgraded_state_dict(under("model", tensors), under("model", like))
    names = [f"model.{_renamed(name)}" for name in _OPTIMISED]
    names += [name for name in optimised if name.startswith("backbone.")]
    upgraded = {name: tensor for name, tensor in tensors.items() if not name.startswith(("model.", "optimizer."))}
    for key, tensor in under("optimizer", tensors).items():
        position, moment = key.split(".")
        upgraded[f"optimizer.{names[int(position)]}.{moment}"] = tensor
    return upgraded | {f"model.{name}": tensor for name, tensor in model.items()}


def _verdict(step: int, source_only_step: int, kept: float) -> Verdict:
    """`kept` is the share of the first labels that adaptation left standing, or NaN without selection."""
    trusted = step > source_only_step
    if math.isnan(kept):
        reason = "No selection was asked for, so the last step's weights predict."
        return Verdict(trusted, step, reason if trusted else "The model was trained on the source alone.")
    if trusted:
        reason = (
            f"The weights of step {step} agree best with the target's neighbourhoods, "
            f"and keep {kept:.0%} of the labels that the source suggests."
        )
    elif kept < 0.45:
        reason = (
            f"Adaptation kept only {kept:.0%} of the labels that the source suggests, so the source-only model "
            "predicts; the features may be too weak to link the two domains."
        )
    else:
        reason = "No adapted checkpoint fits the target better than the source-only model, so that one predicts."
    return Verdict(trusted, step, reason)


def _renamed(name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in _RENAMED.items() if name.startswith(old)), name)
