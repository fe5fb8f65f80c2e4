"""Resolves subject identifiers, which can be global or local to a site."""

from typing import Literal

import numpy as np

from fedmia.core.arrays import IntArray
from fedmia.core.errors import InputError
from fedmia.data.parsing.columns import Categories

# An overlap between sites above both thresholds is too large to result from patient transfers.
_MAX_SHARED_FRACTION = 0.2
_MIN_SHARED_COUNT = 5


def resolve_subject_ids(
    subject_codes: IntArray, sites: Categories | None, scope: Literal["table", "site"] | None
) -> IntArray:
    """Return each row's zero-based subject ID.

    Args:
        subject_codes: The encoded subject column, shape (rows,).
        sites: Each row's file or group.
        scope: The value of `data.subjects_within`.

    Raises:
        InputError: `scope` is `"site"` without `sites`, or is None and sites share many codes.
    """
    if sites is None and scope == "site":
        raise InputError(
            'data.subjects_within: "site" requires one file per site, or a group column'
        )
    if sites is None or scope == "table":
        return subject_codes
    site_count = len(sites.names)
    pairs, subject_ids = np.unique(subject_codes * site_count + sites.codes, return_inverse=True)
    if scope == "site":
        return subject_ids
    pair_subjects, pair_sites = np.divmod(pairs, site_count)
    is_shared = np.bincount(pair_subjects)[pair_subjects] > 1
    shared_counts = np.bincount(pair_sites, is_shared)
    is_ambiguous = (shared_counts >= _MIN_SHARED_COUNT) & (
        shared_counts > _MAX_SHARED_FRACTION * np.bincount(pair_sites)
    )
    if is_ambiguous.any():
        site_index = is_ambiguous.argmax()
        raise InputError(
            f"data.subject: {shared_counts[site_index]:.0f} subjects of "
            f"'{sites.names[site_index]}' also occur at another site; set data.subjects_within to "
            f'"site" if identifiers are local to a site, or to "table" if they are global'
        )
    return subject_codes
