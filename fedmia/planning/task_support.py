"""Rejects the attacks, defenses and settings that do not support a cell's task or model."""

from collections.abc import Iterator

from fedmia.attacks import Attack
from fedmia.attacks.text import EmbeddingSimilarity
from fedmia.config.cells import Cell
from fedmia.core.errors import format_list
from fedmia.core.user_code import is_user_class
from fedmia.data.table import Table
from fedmia.defenses import Defense

# These hooks read or replace the inputs, the outputs or the activations as vectors.
_VECTOR_HOOKS = ("prepare", "change_batch", "dropout")


def find_unsupported_settings(cell: Cell, table: Table) -> Iterator[str]:
    """Yield an error message for each, which lists the attacks or defenses that are supported."""
    model = cell.scenario.model
    for section, variants, registry in (
        ("attacks", cell.possible_attacks, Attack.kinds),
        ("defenses", cell.defense.defenses, Defense.kinds),
    ):
        for variant in variants:
            if table.task not in variant.tasks:
                subject = f"the task '{table.task}'"
            elif model.is_fine_tuned and not _supports_fine_tuning(type(variant)):
                subject = f"model.trainable='{model.trainable}'"
            else:
                continue
            supported_kinds = sorted(
                kind
                for kind, other in registry.items()
                if table.task in other.tasks
                and (not model.is_fine_tuned or _supports_fine_tuning(other))
            )
            is_undeclared = is_user_class(type(variant)) and table.task not in variant.tasks
            yield (
                f"{section}: {variant.kind} does not support {subject}"
                f"{', unless its class lists it in `tasks`' if is_undeclared else ''}. These do: "
                f"{format_list(supported_kinds, limit=len(supported_kinds))}"
            )
    yield from _find_pretrained_conflicts(cell, table)
    audit = cell.scenario.audit
    has_class_canaries = audit and set(audit.kinds) != {"gradient"}
    if has_class_canaries and (table.task != "classification" or table.word_features is not None):
        yield (
            "audit.kinds: mislabelled and outlying canaries require classification of feature "
            'vectors or images. Set audit.kinds = ["gradient"].'
        )


def _supports_fine_tuning(variant: type[Attack] | type[Defense]) -> bool:
    """Whether the class needs no inputs other than the table's rows, and no hidden layers."""
    if issubclass(variant, Attack):
        return variant.access in ("outputs", "weights") or issubclass(variant, EmbeddingSimilarity)
    return all(
        getattr(variant, name) is getattr(Defense, name) for name in (*_VECTOR_HOOKS, "front")
    )


def _find_pretrained_conflicts(cell: Cell, table: Table) -> Iterator[str]:
    scenario = cell.scenario
    if scenario.model.kind != "pretrained":
        return
    unused_keys = ["model.max_tokens" if table.image_shape else "model.image_size"]
    if scenario.subpopulations.kind in ("column", "random"):
        unused_keys.append("data.text_features")
    for key in unused_keys:
        if key in cell.swept_settings:
            yield f"sweep.{key}: has no effect with this pretrained model and data"
    if scenario.data.scaling != table.scaling:
        yield "data.scaling: has no effect, because the pretrained model scales all inputs"
    for defense in cell.defense.defenses:
        if defense.requires_minmax_scaling and not scenario.model.is_fine_tuned:
            yield f"defenses: {defense.kind} requires features in [0, 1], which embeddings are not"
    if scenario.model.is_fine_tuned and scenario.federation.train:
        yield "federation.train: requires model.trainable='head' for a pretrained model"
