"""Detects rows that are not independent: repeated identifiers and exact duplicates."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from fedmia.core.arrays import FloatArray, IntArray
from fedmia.data.parsing.identifiers import MIN_DISTINCT_COUNT, to_snake_case
from fedmia.data.raw_table import is_text

_PERSON = (
    "pat(ient(en)?)?|paciente|pt|u?subj(ect)?|person|participant|respondent|individual|member"
    "|beneficiary|bene|customer|user|donor|student|employee"
)
# Before another noun, `num`, `no` and `code` describe that noun, as in `patient_num_visits`.
_END_OF_NAME = r"(_(\d+|x|y|id|hash|hashed|anon\w*|pseudo\w*|enc|encrypted|masked|deid\w*))?$"
_PERSON_IDENTIFIER = re.compile(
    rf"(^|_)(({_PERSON})_?(unique_?)?(id|identifier|uuid|hash)"
    rf"|id_?({_PERSON})|mrn|ssn|nhs_?(no|number)|medical_record_(no|number)|seqn)(_|$)"
    rf"|(^|_)({_PERSON})_?(unique_?)?(key|no|nr|nbr|num|number|nummer){_END_OF_NAME}"
)
_PERSON_CODE = re.compile(rf"(^|_)({_PERSON})_?(unique_?)?code{_END_OF_NAME}")
_PERSON_NOUN = re.compile(rf"(?!pt$)({_PERSON}|pid|nhs|e_?mail(_address)?)$")
_FULL_NAME = re.compile(rf"((full|{_PERSON})_?)?name$")
_IDENTIFIER = re.compile(
    r"(^|_)(id|uuid|guid|identifier)(_|$)|^(case|record|encounter|study)_?(id|no|nr|nbr|num|number)$"
)
# Entities that many independent subjects share.
_SHARED_ENTITY = re.compile(
    r"hosp|site|cent(er|re)|clinic|facility|ward|unit(_|$)|depart|provider|doctor|physician|surgeon"
    r"|nurse|caregiver|practice|school|region|county|country|state|city|district|tract|zip|post"
    r"|location|payer|insur|plan|drug|medication|diag|icd|dx|drg|proc|concept|item|product|store"
    r"|type|categor|class|group|source|batch|plate|device|scanner|gene|date|time|day|month|year"
)
_SERIAL_CODE = re.compile(r"(\D+)\d{3,}")
_HASH = re.compile(r"[0-9a-fA-F-]{16,}")
_MIN_REPORTED_SHARE = 0.01
_MAX_ROWS_PER_VALUE = 50


@dataclass(frozen=True)
class RepeatedIdentifier:
    """A column whose values identify people and occur in several records."""

    name: str
    distinct_count: int
    row_count: int
    repeats_within_site: bool

    def format_summary(self) -> str:
        """Return the column's name and counts, without any of its values."""
        return (
            f"column '{self.name}' looks like a person's identifier and repeats "
            f"({self.distinct_count:,} values in {self.row_count:,} rows)"
        )


def find_repeated_identifier(
    columns: Mapping[str, pa.Array],
    site_ids: IntArray,
    subject_ids: IntArray | None,
    *,
    across_sites: bool,
    declared_features: Collection[str],
) -> RepeatedIdentifier | None:
    """Find the column that most probably links records of one person.

    Args:
        columns: All columns except the label, groups and subject, including dropped ones.
        site_ids: Each row's file or group.
        subject_ids: Each row's declared subject. Without it, each row is a record.
        across_sites: Whether a person's identifier is the same at every site.
        declared_features: Features that are declared numeric or categorical. They are examined
            only if their name denotes a person.

    Returns:
        The column, or None if no identifier repeats.
    """
    record_ids = np.arange(len(site_ids)) if subject_ids is None else subject_ids
    candidates = []
    has_unique_person = subject_ids is not None
    for name, values in columns.items():
        snake_name = to_snake_case(name)
        is_explicit = bool(_PERSON_IDENTIFIER.search(snake_name))
        is_code = bool(_PERSON_CODE.search(snake_name))
        is_person = is_explicit or is_code or bool(_PERSON_NOUN.match(snake_name))
        if not is_person and (name in declared_features or _SHARED_ENTITY.search(snake_name)):
            continue
        encoded = values.dictionary_encode()
        distinct_count = len(encoded.dictionary)
        # A category has few values with many rows per value. Large cohorts can have long series.
        rows_per_value = (len(values) - values.null_count) / max(distinct_count, 1)
        is_category_like = rows_per_value > max(_MAX_ROWS_PER_VALUE, distinct_count)
        if is_category_like and not is_person and snake_name != "id":
            continue
        is_explicit = is_explicit or (is_code and not is_category_like)
        if distinct_count < (3 if is_explicit else 10 if is_person else MIN_DISTINCT_COUNT):
            continue
        codes = encoded.indices.fill_null(-1).to_numpy().astype(np.int64)
        is_valid = codes >= 0
        codes = codes[is_valid]
        min_share = 0.0 if is_person else _get_min_share(snake_name, encoded.dictionary, codes)
        if min_share is None:
            continue
        site_codes = codes * (site_ids.max() + 1) + site_ids[is_valid]
        within_site = _compute_repeated_share(site_codes, record_ids[is_valid]) > min_share
        is_global = is_person and across_sites and subject_ids is None
        if within_site or (is_global and distinct_count < len(codes)):
            identifier = RepeatedIdentifier(name, distinct_count, len(codes), within_site)
            candidates.append((not is_person, distinct_count, identifier))
        elif is_person and is_valid.all():
            has_unique_person = True
    # If a person identifier is unique per record, a repeated generic identifier is not a subject.
    candidates = [candidate for candidate in candidates if not (candidate[0] and has_unique_person)]
    return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None


def _get_min_share(snake_name: str, distinct_values: pa.Array, codes: IntArray) -> float | None:
    """Return the share of repeated values that chance explains, or None for no identifier."""
    if _IDENTIFIER.search(snake_name):
        return 0.0
    if _FULL_NAME.match(snake_name):
        return 0.2  # Different people can have one name.
    first_values = distinct_values[:1000].cast(pa.string()).to_pylist()
    if is_text(distinct_values):
        prefixes = {match and match[1] for match in map(_SERIAL_CODE.fullmatch, first_values)}
        if (len(prefixes) == 1 and None not in prefixes) or all(map(_HASH.fullmatch, first_values)):
            return 0.2
    # Long integers in runs of adjacent rows, as longitudinal exports have them.
    is_long_integer = all(text.isdecimal() and len(text) >= 5 for text in first_values)
    # A sorted amount, such as a salary, also has runs, but only because it is rounded.
    is_rounded = 2 * sum(text.endswith("00") for text in first_values) > len(first_values)
    return 0.5 if is_long_integer and not is_rounded and np.all(np.diff(codes) >= 0) else None


def _compute_repeated_share(codes: IntArray, record_ids: IntArray) -> float:
    """Return the share of distinct `codes` that occur in more than one record."""
    record_counts = pd.Series(record_ids).groupby(codes).nunique()
    return float((record_counts > 1).mean())


def describe_duplicates(
    columns: Sequence[FloatArray | IntArray],
    images: FloatArray | None,
    subject_ids: IntArray | None,
) -> list[str]:
    """Return a note on the rows that equal an earlier row of another subject, if 1% or more do.

    Args:
        columns: The label and the features, as numbers or category codes.
        images: The images, if they are the features.
        subject_ids: Each row's subject, if a subject column is declared.
    """
    if images is not None:
        digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
        columns = [*columns, np.frombuffer(digests, dtype=np.int64)]
    row_count = len(columns[0])
    duplicate_count = _count_duplicates(columns, subject_ids, None)
    if duplicate_count < _MIN_REPORTED_SHARE * row_count:
        return []
    summary = (
        f"{duplicate_count:,} of {row_count:,} rows ({duplicate_count / row_count:.0%}) are exact "
        f"duplicates of an earlier row in every feature and the label."
    )
    # Shuffling each column separately keeps the collisions that few distinct values cause.
    # Correlated columns collide several times as often.
    chance_count = _count_duplicates(columns, subject_ids, np.random.default_rng(0))
    if images is None and duplicate_count <= 10 * chance_count:
        return [
            f"{summary} With so few distinct values, different people can match by chance. No "
            f"attack can distinguish identical rows, which lowers the measured advantage."
        ]
    return [
        f"{summary} A held-out copy of a member gets the member's score, which lowers the measured "
        f"advantage. If the copies are one person's, it understates the risk: remove them, or set "
        f"data.subject."
    ]


def _count_duplicates(
    columns: Sequence[FloatArray | IntArray],
    subject_ids: IntArray | None,
    rng: np.random.Generator | None,
) -> int:
    """Count duplicates by 64-bit row hashes. With `rng`, each column is shuffled first."""
    hashes = np.zeros(len(columns[0]), dtype=np.uint64)
    for column in columns:
        # Adding 0 turns -0.0 into 0.0, and `nan_to_num` gives every NaN one bit pattern.
        value_hashes = pd.util.hash_array(np.nan_to_num(column + 0, nan=np.inf))
        column_hashes = value_hashes if rng is None else rng.permutation(value_hashes)
        hashes = pd.util.hash_array(hashes) ^ column_hashes
    records = pd.DataFrame({"hash": hashes, "subject": subject_ids})
    record_count = len(records) if subject_ids is None else len(records.drop_duplicates())
    return record_count - len(pd.unique(hashes))
