import numpy as np
import pytest

from mnist_bp.nn.initializers import draw_gabor_filters, draw_weights

DEVIATIONS = {"zeros": 0, "normal": 1, "he": 0.1, "xavier": 250**-0.5, "fixed": 0.1 / 3**0.5, "scaled": 600**-0.5}


@pytest.mark.parametrize(("method", "deviation"), DEVIATIONS.items())
def test_weights_have_their_textbook_standard_deviation(method, deviation):
    weights = draw_weights((201, 300), method, np.random.default_rng(0))
    assert weights[:-1].std() == pytest.approx(deviation, rel=0.02) and abs(weights.mean()) <= deviation / 50
    assert not weights[-1].any()


def test_gabor_filters_are_local_and_linearly_independent():
    filters = draw_gabor_filters((28, 40), 50, None, np.random.default_rng(0))
    energy = np.sort(filters**2, axis=0)
    assert (energy[-200:].sum(axis=0) > 0.9 * energy.sum(axis=0)).all()
    assert np.linalg.matrix_rank(filters) == 50
