"""The defenses that change only what the service returns."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from fedmia.defenses import Defense
from fedmia.defenses.base import PredictionContext
from tests.support import run_study

_NORMAL_SAMPLES = torch.randn(6000, 5, generator=torch.Generator().manual_seed(0))
MEMBER_LOGITS = 5 * _NORMAL_SAMPLES[:3000]
RESERVE_LOGITS = 2 * _NORMAL_SAMPLES[3000:]
LOGITS = torch.cat([MEMBER_LOGITS, RESERVE_LOGITS])


def serve_logits(kind, **settings):
    context = PredictionContext(np.random.default_rng(0), lambda: (MEMBER_LOGITS, RESERVE_LOGITS))
    return Defense.from_config({"kind": kind, **settings}).serve(LOGITS, context)


@pytest.mark.parametrize(
    ("kind", "zero_settings"),
    [
        ("top_k", {"k": 5}),
        ("rounding", {"digits": 30}),
        ("noisy_logits", {"deviation": 0}),
        ("mem_guard", {"budget": 0}),
    ],
)
def test_zero_strength_is_no_defense(kind, zero_settings):
    torch.testing.assert_close(serve_logits(kind, **zero_settings).softmax(1), LOGITS.softmax(1))


@pytest.mark.parametrize("kind", ["top_k", "label_only", "rounding", "mem_guard"])
def test_the_label_never_changes(kind):
    assert torch.equal(serve_logits(kind).argmax(dim=1), LOGITS.argmax(dim=1))


def test_outputs_match_their_definitions():
    probabilities = LOGITS.softmax(dim=1)
    top_probabilities = probabilities * (probabilities >= probabilities.topk(2).values[:, 1:])
    rounded_probabilities = probabilities.round(decimals=1)
    for actual, expected in (
        (serve_logits("top_k", k=2), top_probabilities),
        (serve_logits("rounding"), rounded_probabilities),
        (
            serve_logits("label_only"),
            (probabilities == probabilities.amax(dim=1, keepdim=True)).float(),
        ),
    ):
        expected = expected / expected.sum(dim=1, keepdim=True)
        torch.testing.assert_close(actual.softmax(dim=1), expected, atol=1e-5, rtol=0)
    noise = serve_logits("noisy_logits", deviation=2) - LOGITS
    assert stats.kstest(noise.flatten() / 2, "norm").pvalue > 0.001


@pytest.mark.parametrize("budget", [0.02, 0.1, 0.8])
def test_mem_guard_distortion_is_within_budget(budget):
    distortions = (
        (serve_logits("mem_guard", budget=budget).softmax(1) - LOGITS.softmax(1)).abs().sum(1)
    )
    assert 0 < distortions.mean() < budget + 3 * stats.sem(distortions)


def test_mem_guard_reduces_confidence_auc():
    undefended_auc, defended_auc = (
        roc_auc_score(np.arange(6000) < 3000, logits.log_softmax(dim=1).amax(dim=1))
        for logits in (LOGITS, serve_logits("mem_guard", budget=2))
    )
    assert abs(defended_auc - 0.5) < 0.4 * (undefended_auc - 0.5)


def test_output_defenses_do_not_affect_label_weight_or_update_attacks(noise):
    kinds = ["none", "top_k", "label_only", "rounding", "mem_guard", "noisy_logits"]
    attacks = [{"kind": kind, "observer": "service"} for kind in ("confidence", "boundary")]
    summary = run_study(
        noise,
        game={"reserve": 0.2},
        attacks=[*attacks, "confidence", {"kind": "update_cosine", "observer": "server"}],
        federation={"clients": 1, "rounds": 2, "local_steps": 150},
        defenses=[{"kind": kind} for kind in kinds],
    ).summary.query("against == 'held_out'")
    advantages = summary.pivot(index="defense", columns=["observer", "attack"], values="advantage")
    assert advantages["model"].nunique().item() == advantages["server"].nunique().item() == 1
    service_advantages = advantages["service"]
    assert service_advantages["boundary"].drop("noisy_logits").nunique() == 1
    assert service_advantages["boundary"].min() > 0.5
    assert (
        service_advantages["confidence"]["label_only"]
        == 0
        < service_advantages["confidence"]["none"] - 0.3
    )
