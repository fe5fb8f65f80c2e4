"""Computes the guarantee of each distinct mechanism of a study once."""

import math
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from fedmia.core.errors import InputError
from fedmia.core.process_pool import map_in_order
from fedmia.core.user_code import describe_exception
from fedmia.defenses import Defense
from fedmia.defenses.gaussian import GaussianDefense
from fedmia.privacy.mechanism import MAX_NOISE, MIN_DELTA, MIN_NOISE, Guarantee, Mechanism

type CalibrationRequest = tuple[Defense, Mechanism]
"""A defense, and its base mechanism without clipping or noise."""

_MAX_SERIAL_CALIBRATIONS = 16


class GuaranteeCache(Protocol):
    """Retains guarantees between plans."""

    def load(self, defense: Defense, base_mechanism: Mechanism) -> Guarantee | None:
        """Return the cached guarantee, or None."""

    def add(self, defense: Defense, base_mechanism: Mechanism, guarantee: Guarantee) -> None:
        """Store a guarantee that `load` did not return."""


def calibrate_mechanisms(
    requests: Iterable[CalibrationRequest], worker_count: int, cache: GuaranteeCache | None
) -> dict[CalibrationRequest, Guarantee]:
    """Return the guarantee of each of `requests`, computing only those that `cache` lacks."""
    unit_requests = {request: (_reset_clip(request[0]), request[1]) for request in requests}
    guarantees = _load_or_compute_guarantees(
        list(dict.fromkeys(unit_requests.values())), worker_count, cache
    )
    return {
        request: _restore_clip(request[0], guarantees[unit_request])
        for request, unit_request in unit_requests.items()
    }


def _is_clip_invariant(defense: Defense) -> bool:
    """Whether ε does not depend on `defense.clip`, because the noise is a multiple of it."""
    is_builtin = isinstance(defense, GaussianDefense) and not defense.is_user_defined
    return is_builtin and defense.stage is not None


def _reset_clip(defense: Defense) -> Defense:
    return defense.model_copy(update={"clip": 1.0}) if _is_clip_invariant(defense) else defense


def _restore_clip(defense: Defense, guarantee: Guarantee) -> Guarantee:
    if not _is_clip_invariant(defense):
        return guarantee
    return replace(
        guarantee,
        mechanism=replace(guarantee.mechanism, clip=cast(GaussianDefense, defense).clip_norm),
        observer_guarantees=tuple(
            _restore_clip(defense, item) for item in guarantee.observer_guarantees
        ),
    )


def _load_or_compute_guarantees(
    requests: list[CalibrationRequest], worker_count: int, cache: GuaranteeCache | None
) -> dict[CalibrationRequest, Guarantee]:
    guarantees = {
        request: guarantee for request in requests if cache and (guarantee := cache.load(*request))
    }
    # A defense without a stage needs no accountant, so a worker would only add overhead.
    guarantees |= {
        request: _calibrate_mechanism(request) for request in requests if request[0].stage is None
    }
    missing_requests = [request for request in requests if request not in guarantees]
    is_parallel = len(missing_requests) > _MAX_SERIAL_CALIBRATIONS
    if is_parallel:
        import_module("fedmia.privacy.calibration")  # Once, instead of in each forked worker.
    calibrated = map_in_order(
        _calibrate_mechanism, missing_requests, workers=worker_count if is_parallel else 1
    )
    for request, guarantee in zip(missing_requests, calibrated, strict=True):
        guarantees[request] = guarantee
        if cache:
            cache.add(*request, guarantee)
    return guarantees


def _calibrate_mechanism(request: CalibrationRequest) -> Guarantee:
    return account_for_defense(*request)


def account_for_defense(defense: Defense, base_mechanism: Mechanism) -> Guarantee:
    """Account for the mechanism that training will execute, whatever ε the defense claims.

    Raises:
        InputError: If training cannot execute the mechanism that `defense.protect` returns.
    """
    try:
        claim = defense.protect(base_mechanism)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(f"defenses: {defense.kind} raised {describe_exception(error)}") from None
    try:
        if not isinstance(claim, Guarantee):
            raise ValueError(f"must return a Guarantee, got {type(claim).__name__}")
        clip = claim.mechanism.clip
        noise_multiplier = claim.mechanism.noise_multiplier
        mechanism = replace(base_mechanism, clip=clip, noise_multiplier=noise_multiplier)
        if mechanism != claim.mechanism:
            raise ValueError("may change only the mechanism's clip and noise_multiplier")
        if not clip > 0 or (noise_multiplier and not mechanism.clips):
            raise ValueError(f"must return a positive clip, finite if there is noise, got {clip}")
        if not noise_multiplier:
            return Guarantee(mechanism, math.inf, math.inf, claim.delta, advantage=1.0)
        if not (MIN_NOISE <= noise_multiplier <= MAX_NOISE and MIN_DELTA <= claim.delta < 1):
            raise ValueError(
                f"returned noise_multiplier={noise_multiplier:g} and delta={claim.delta:g}; the "
                f"accountant requires {MIN_NOISE:g} to {MAX_NOISE:g}, and {MIN_DELTA:g} to below 1"
            )
    except ValueError as error:
        raise InputError(f"defenses: {defense.kind}.protect {error}") from None
    from fedmia.privacy.accounting import compute_guarantee  # Slow to import.

    return compute_guarantee(mechanism, claim.delta)
