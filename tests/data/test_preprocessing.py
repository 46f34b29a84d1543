import numpy as np

from mnist_bp.data import preprocessing
from mnist_bp.data.dataset import to_columns
from mnist_bp.nn.layers import append_bias_node


def test_pca_keeps_the_leading_variance_and_folds_exactly(sample):
    pixels = to_columns(sample.test.inputs)
    projection = preprocessing.fit_pca(pixels, 30)
    basis = projection[:-1] / np.linalg.norm(projection[:-1], axis=0)
    assert (basis.T @ pixels).var(axis=1).sum() > 0.97 * np.linalg.eigvalsh(np.cov(pixels))[-30:].sum()

    weights = np.random.default_rng(0).random((31, 4), np.float32)
    expected = weights.T @ append_bias_node(preprocessing.apply_pca(projection, pixels))
    actual = preprocessing.fold_pca(projection, weights).T @ append_bias_node(pixels)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_standardization_gives_unit_variance_and_folds_exactly():
    rng = np.random.default_rng(0)
    rows, weights = np.float32(rng.normal((5, -300, 0.1), (0.1, 40, 0), (99, 3))), rng.random((4, 2), np.float32)
    scaling = preprocessing.fit_standardization(rows)
    x = preprocessing.apply_standardization(scaling, rows.T)
    np.testing.assert_allclose([x.mean(axis=1), x.std(axis=1)], [[0, 0, 0], [1, 1, 0]], atol=1e-4)
    folded = preprocessing.fold_standardization(scaling, weights)
    np.testing.assert_allclose(folded.T @ append_bias_node(rows.T), weights.T @ append_bias_node(x), atol=1e-4)
