"""Detects identifier columns, which as features would identify a record or a site."""

import re
import unicodedata

import numpy as np

from fedmia.core.arrays import FloatArray
from fedmia.data.parsing.columns import Categories

MAX_CATEGORIES = 1000
MIN_DISTINCT_COUNT = 30
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|mrn|ssn|nhs|uuid|identifier|key)($|[\W_]))|[a-z](ID|Id)$"
    r"|(?i:(pat(ient(en)?)?|subj(ect)?|person|participant|case|record|encounter)"
    r"[\W_]?(id|no|nr|nbr|num|number|nummer)\.?$)"
    r"|(?i:^(index|unnamed:? [01])$)"
)
_PERSONAL_DETAIL = re.compile(
    r"(^|_)((first|last|given|family|middle|maiden|full|sur|fore|nick|user|pat|pt|patient|subject"
    r"|person|participant|customer|mother|father|f|l)_?names?|name_(first|last|given|family)"
    r"|(vor|nach|familien)name|prenom|apellidos?|cognome|initials|e_?mail|street|address"
    r"|(tele)?phone(_?(no|number))?)(_?\d)?$"
    r"|^(names?|first|last|nom|nombre|nome|naam)$"
)
# Fewer values are a flag or a type, as `address` is for urban and rural.
_MIN_PERSONAL_DETAIL_COUNT = 10


def to_snake_case(name: str) -> str:
    """Normalize a column name such as `PatientID` or `Prénom` to `patient_id` or `prenom`."""
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unaccented)
    return re.sub(r"[\W_]+", "_", separated).strip("_").lower()


def is_mostly_distinct(distinct_count: int, row_count: int) -> bool:
    """Return whether `distinct_count` values in `row_count` rows are too many for categories."""
    return distinct_count >= MIN_DISTINCT_COUNT and distinct_count > row_count / 2


def get_categorical_rejection_reason(
    name: str, column: Categories, *, is_declared: bool
) -> str | None:
    """Return why the categorical `column` cannot be a feature, or None if it can.

    Args:
        name: The column's name.
        column: Its values.
        is_declared: Whether it is declared categorical. Then only `MAX_CATEGORIES` applies.
    """
    category_count = len(column.names)
    observed_count = int(np.sum(column.codes >= 0))
    has_identifier_name = category_count >= MIN_DISTINCT_COUNT and _IDENTIFIER_NAME.search(name)
    if category_count > MAX_CATEGORIES or (
        not is_declared
        and (has_identifier_name or is_mostly_distinct(category_count, observed_count))
    ):
        return f"has {category_count} different values, like an identifier or free text"
    is_personal = _PERSONAL_DETAIL.search(to_snake_case(name))
    if is_personal and not is_declared and category_count >= _MIN_PERSONAL_DETAIL_COUNT:
        return "looks like a personal name or contact detail, which is an identifier"
    return None


def get_numeric_rejection_reason(name: str, values: FloatArray) -> str | None:
    """Return why the numeric column `name` cannot be a feature, or None if it can."""
    values = values[~np.isnan(values)]
    if len(values) < MIN_DISTINCT_COUNT or np.any(values != np.rint(values)):
        return None
    if _IDENTIFIER_NAME.search(name) and len(np.unique(values)) >= MIN_DISTINCT_COUNT:
        return "looks like an identifier"
    if values.min() >= 1e6 and _PERSONAL_DETAIL.search(to_snake_case(name)):
        return "looks like a contact detail, which is an identifier"
    is_consecutive = len(values) - 1 <= np.ptp(values) < 2 * len(values)
    is_fixed_width = values.min() >= 1e6 and len(f"{values.min():.0f}") == len(
        f"{values.max():.0f}"
    )
    if (is_consecutive or is_fixed_width) and len(np.unique(values)) == len(values):
        return "looks like a row number"
    return None
