import numpy as np
import pytest

import mnist_bp
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset
from tests.support import create_training_state


@pytest.mark.parametrize("seed", range(5))
def test_duplicate_rows_are_in_the_same_split(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(100, size=2000)
    x = np.float32(rng.integers(-3, 4, (100, 6)))[rows] * 1.0
    x[(x == 0) & (rng.random(x.shape) < 0.5)] = -0.0
    _, splits = create_training_state(
        load_dataset((x, rows % 2), None, ReadOptions()), validation="20%", test_size=1 / 7
    )
    subsets = splits.get_samples(splits.train_indices), splits.validation, splits.test
    unique_rows = [set(map(tuple, subset.inputs.tolist())) for subset in subsets]
    assert sum(map(len, unique_rows)) == len(set.union(*unique_rows)) and sum(map(len, subsets)) == 2000
    assert [len(subset) for subset in subsets[1:]] == pytest.approx([343, 285], abs=25)


def test_held_out_split_covers_sorted_classes_and_preserves_the_mnist_split():
    x = np.zeros((70_000, 784), np.uint8)
    x[:, 400:404], x[:, 300] = np.arange(70_000, dtype="<u4").view(np.uint8).reshape(-1, 4), 255
    assert set(mnist_bp.load_data((x, np.arange(70_000) // 7000))[1][1]) == set(range(10))
    shuffled_labels = np.random.default_rng(0).integers(10, size=70_000)
    np.testing.assert_array_equal(mnist_bp.load_data((x, shuffled_labels))[1][1], shuffled_labels[60_000:])
