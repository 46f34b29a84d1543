import numpy as np
import pytest

from mnist_bp.calibration import fit_inverse_temperature
from mnist_bp.nn.losses import compute_softmax


@pytest.mark.parametrize("factor", [0.2, 1, 3])
def test_it_finds_the_factor_that_the_labels_were_drawn_with(factor):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (5, 20_000))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    assert fit_inverse_temperature(logits / factor, labels) == pytest.approx(factor, rel=0.03)


def test_a_sample_weight_equals_repeating_the_sample():
    rng = np.random.default_rng(0)
    logits, counts = rng.normal(0, 2, (3, 30)), rng.integers(4, size=30)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    expected = fit_inverse_temperature(logits.repeat(counts, 1), labels.repeat(counts))
    assert fit_inverse_temperature(logits, labels, counts) == pytest.approx(expected)


def test_confidence_stays_below_one_with_no_errors():
    logits = np.eye(2).repeat(5, axis=1)
    factor = fit_inverse_temperature(logits, logits.argmax(axis=0))
    assert compute_softmax(logits * factor).max() == pytest.approx(21 / 22, abs=0.002)
