"""Decides whether two spellings in a column are one category (`Yes`, `yes`) or two codes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
import pyarrow as pa

from fedmia.core.arrays import IntArray
from fedmia.core.errors import InputError, format_list
from fedmia.data.parsing.columns import Categories, get_category_key
from fedmia.data.raw_table import normalize_name
from fedmia.data.settings import DataSettings

_ALPHANUMERIC_CODE = re.compile(r"[A-Za-z]\d\d")
_ZERO_PADDED = re.compile(r"-?0\d")
_FRACTIONAL = re.compile(r"\d*[.,]0*[1-9]\d*$")
_HETEROZYGOUS_GENOTYPE = re.compile(r"(?=[A-Z][a-z]$)(?i:(.)\1)")
# ICD-9 codes have three digits, and their trailing zeros are significant.
_MAX_CLASS_INDEX = 99


class _Match(Enum):
    EQUAL = auto()
    DISTINCT = auto()
    AMBIGUOUS = auto()


def encode_categories(
    name: str,
    values: pa.Array,
    file_indices: IntArray,
    settings: DataSettings,
    *,
    is_identifier: bool = False,
) -> tuple[Categories, list[str]]:
    """Encode a text column, merging the spellings that denote one category.

    Args:
        name: The column's name, for `data.exact_match` and `data.normalized_match`.
        values: Text, with nulls for missing values.
        file_indices: The index of each row's file.
        settings: The `[data]` section.
        is_identifier: Whether the values identify subjects.

    Returns:
        The categories in sorted order, and notes on similar spellings that stay distinct.

    Raises:
        InputError: The column does not show whether two spellings are one category.
    """
    encoded = values.dictionary_encode()
    spellings: list[str] = encoded.dictionary.to_pylist()
    spelling_indices = encoded.indices.fill_null(-1).to_numpy()
    keys = [(*get_category_key(spelling), "") for spelling in spellings]
    notes = []
    is_exact = normalize_name(name) in map(normalize_name, settings.exact_match)
    is_normalized = normalize_name(name) in map(normalize_name, settings.normalized_match)
    if len(set(keys)) < len(keys) and not is_normalized:
        for is_text in (False, True):
            indices_by_key = defaultdict(list)
            for index, key in enumerate(keys):
                if key[0] == is_text:
                    indices_by_key[key].append(index)
            collisions = [indices for indices in indices_by_key.values() if len(indices) > 1]
            if not collisions:
                continue
            variants = [[spellings[index] for index in indices] for indices in collisions]
            if is_exact:
                match = _Match.DISTINCT
            elif is_text:
                match = _match_letter_case(variants, is_identifier)
            else:
                in_one_file = _has_collision_in_one_file(collisions, spelling_indices, file_indices)
                match = _match_numbers(variants, spellings, in_one_file, is_identifier)
            examples = format_list((" and ".join(map(repr, group)) for group in variants), limit=3)
            if match is _Match.AMBIGUOUS:
                raise InputError(
                    f"column '{name}' has {examples}, which could be one value or different "
                    f"codes; list the column in data.normalized_match to merge them, or in "
                    f"data.exact_match to keep them distinct"
                )
            if match is _Match.DISTINCT:
                for index in (index for indices in collisions for index in indices):
                    keys[index] = (*keys[index][:3], spellings[index])
                if not is_exact:
                    notes.append(
                        f"Column '{name}' holds codes, so {examples} are distinct values. To "
                        f"merge them, list the column in data.normalized_match."
                    )
    first_spelling = dict(zip(reversed(keys), reversed(spellings), strict=True))
    code_by_key = {key: code for code, key in enumerate(sorted(first_spelling))}
    codes = np.array([*(code_by_key[key] for key in keys), -1])
    names = tuple(first_spelling[key] for key in code_by_key)
    return Categories(names, codes[spelling_indices]), notes


def _has_collision_in_one_file(
    collisions: list[list[int]], spelling_indices: IntArray, file_indices: IntArray
) -> bool:
    """Return whether one file contains two spellings of one number."""
    for file_index in np.unique(file_indices):
        file_spellings = set(np.unique(spelling_indices[file_indices == file_index]).tolist())
        if any(len(file_spellings.intersection(indices)) > 1 for indices in collisions):
            return True
    return False


def _match_numbers(
    variants: Sequence[Sequence[str]],
    spellings: Sequence[str],
    in_one_file: bool,
    is_identifier: bool,
) -> _Match:
    """Classify spellings that differ in leading or trailing zeros, such as `042` and `42.0`."""
    if is_identifier and not in_one_file:
        return _Match.EQUAL
    if any(map(_ALPHANUMERIC_CODE.match, spellings)):
        return _Match.DISTINCT if in_one_file else _Match.AMBIGUOUS
    # A spreadsheet strips leading zeros, so `042` and `42` can also be one code.
    if any(_ZERO_PADDED.match(spelling) for group in variants for spelling in group):
        return _Match.AMBIGUOUS
    if is_identifier or not in_one_file:
        return _Match.EQUAL
    is_small = all(abs(get_category_key(group[0])[1]) <= _MAX_CLASS_INDEX for group in variants)
    is_class_index = is_small and not any(map(_FRACTIONAL.match, spellings))
    return _Match.EQUAL if is_class_index else _Match.AMBIGUOUS


def _match_letter_case(variants: Sequence[Sequence[str]], is_identifier: bool) -> _Match:
    """Classify spellings that differ in letter case, Unicode form or whitespace."""
    case_variants = [
        spelling
        for group in variants
        if len({tuple(c.isupper() for c in text if c.isalpha()) for text in group}) > 1
        for spelling in group
    ]
    if not is_identifier:
        is_genotype = any(map(_HETEROZYGOUS_GENOTYPE.match, case_variants))
        return _Match.DISTINCT if is_genotype else _Match.EQUAL
    # Mixed case such as `a0Ba0` comes from a case-sensitive generator, not from data entry.
    if any(
        " " not in text and text not in (text.lower(), text.upper(), text.capitalize())
        for text in case_variants
    ):
        return _Match.DISTINCT
    has_digits = any(character.isdigit() for text in case_variants for character in text)
    return _Match.AMBIGUOUS if has_digits else _Match.EQUAL
