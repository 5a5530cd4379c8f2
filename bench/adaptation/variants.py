"""The settings that are compared, and the tasks on which each is run."""

from pdavi_fast.method import PRESETS, Settings

ABLATIONS = {
    "literal preset": PRESETS["literal"],
    "source-only preset": PRESETS["source-only"],
    "no propagation": Settings(refine=False),
    "no neighbours": Settings(neighbours=0),
    "absent classes forgotten": Settings(absent_weight=0),
    "no presence prior": Settings(presence_prior=False),
    "no exemplars": Settings(exemplars=False),
    "no offset": Settings(offset=False),
    "no target metric": Settings(target_metric=False),
    "no whitening": Settings(whiten=False),
    "no selection": Settings(select=False),
    "no input noise": Settings(input_noise=0),
    "no pseudo-label loss": Settings(pseudo_label_weight=0),
    "no L_adv": Settings(adversarial_weight=0),
    "no L_var": Settings(variational_weight=0),
    "no L_em": Settings(entropy_weight=0),
    "no L_adv, L_var or L_em": Settings(adversarial_weight=0, variational_weight=0, entropy_weight=0),
    "with MMD": Settings(mmd_weight=0.1),
}

ABLATION_TASKS = {
    "standard": ("A→W", "A→D", "W→A"),
    "random": ("A→W 5", "D→A 5", "A→D 20", "W→A 31"),
    "imbalanced": ("A→W 10", "D→W 31"),
    "digits": ("M→U 7",),
    "unframed": ("M→U 0-4",),
}


def variants_for(suite: str, name: str) -> dict[str, Settings]:
    if name in ABLATION_TASKS.get(suite, ()):
        return {"default": Settings()} | ABLATIONS
    return {"default": Settings()} | ({"literal preset": PRESETS["literal"]} if suite == "standard" else {})
