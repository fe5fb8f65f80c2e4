"""The closed forms of the margins against their definition."""

import numpy as np
import pytest

from fedmia.federation.views import ModelView


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("scale", [0, 1, 50, 1e4, 1e30])
@pytest.mark.parametrize("class_count", [2, 3, 11])
def test_view_matches_the_definitions(class_count, scale, order):
    rng = np.random.default_rng(class_count)
    # Rounding produces tied logits.
    logits = (scale * rng.normal(size=(200, class_count)).round(1)).astype(np.float32, order=order)
    labels = rng.integers(class_count, size=200)
    original_logits = logits.astype(float)
    expected_margins = np.column_stack(
        [
            -np.logaddexp.reduce(np.delete(original_logits, index, 1) - logits[:, [index]], axis=1)
            for index in range(class_count)
        ]
    )
    expected_label_margins = expected_margins[np.arange(200), labels]
    view = ModelView(logits, labels)
    np.testing.assert_allclose(view.margins, expected_margins, rtol=1e-12, atol=1e-11)
    np.testing.assert_allclose(view.label_margins, expected_label_margins, rtol=1e-12, atol=1e-11)
    np.testing.assert_allclose(view.losses, np.logaddexp(0, -expected_label_margins), rtol=1e-9)
    assert np.array_equal(view.correct, logits.argmax(axis=1) == labels)
    assert np.array_equal(logits, original_logits)
