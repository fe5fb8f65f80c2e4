"""A valid configuration for every registered defense, including those that are added later."""

import pydantic

from fedmia.core.user_code import is_user_class
from fedmia.defenses import Defense

FAST_DEFENSE_SETTINGS = {
    "selena": {"epochs": 2},
    "distillation": {"epochs": 2},
    "generated_data": {"steps": 9},
    "teacher_voting": {"teachers": 2, "epochs": 2},
}


def create_default_config(kind):
    """Return the defaults, with a noise multiplier if the defense requires a noise setting."""
    try:
        Defense.kinds[kind]()
    except pydantic.ValidationError:
        return {"kind": kind, "noise_multiplier": 1.0}
    return {"kind": kind}


DEFAULT_DEFENSES = {
    kind: Defense.from_config(create_default_config(kind))
    for kind, defense_class in Defense.kinds.items()
    if not is_user_class(defense_class)
}
TRAINING_DEFENSE_KINDS = [
    kind
    for kind, defense in DEFAULT_DEFENSES.items()
    if defense.acts_in_training and not defense.stage
]
"""The kinds that override a training hook and have no mechanism."""
VARIANT_CONFIGS = [
    {"kind": "selena", "assignment": "folds", "models": 3, "left_out": 2, "pretraining_epochs": 1},
    {"kind": "distillation", "generations": 2, "top_k": 2, "reserve_share": 0.5},
    {"kind": "adversarial", "loss": "least_squares"},
    {"kind": "domain_adaptation", "source": "noisy_members"},
    *({"kind": "generated_data", "generator": name} for name in ("gan", "energy", "autoencoder")),
]
"""The options that select another training method."""


def speed_up_config(config):
    return {**FAST_DEFENSE_SETTINGS.get(config["kind"], {}), **config}


def format_config(config):
    return "-".join(map(str, list(config.values())[:2]))
