import numpy as np
import pytest

from mnist_bp.data.augmentation import ElasticTransform, TranslateAndErase
from mnist_bp.data.dataset import to_columns

WEAK, STRONG = ElasticTransform(is_strong=False), ElasticTransform(is_strong=True)


def augment_images(augmentation, images, strength, group_size):
    return np.hstack(list(augmentation(images, strength, group_size, np.random.default_rng(0))))


@pytest.mark.parametrize("augmentation", [WEAK, STRONG, TranslateAndErase(is_strong=True)])
@pytest.mark.parametrize("shape", [(300, 28, 28), (5, 9, 40)])
def test_a_vanishing_strength_changes_nothing(augmentation, shape):
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.testing.assert_allclose(augment_images(augmentation, images, 1e-9, 128), to_columns(images), atol=1e-4)


def test_an_elastic_transform_moves_the_foreground_but_keeps_its_sum(sample):
    original, augmented = to_columns(sample.test.inputs), augment_images(WEAK, sample.test.inputs, 1, 32)
    assert 0.85 < augmented.sum() / original.sum() < 1.15
    assert 0.4 < np.corrcoef(augmented.ravel(), original.ravel())[0, 1] < 0.9


def test_the_strong_transform_changes_gray_pixels_but_not_background_or_foreground():
    def get_center_values(level, augmentation, strength=1):
        augmented = augment_images(augmentation, np.full((500, 28, 28), level, np.uint8), strength, 50)
        return np.median(augmented.reshape(28, 28, -1)[12:16, 12:16], axis=(0, 1))

    assert not get_center_values(0, STRONG).any() and get_center_values(255, STRONG, strength=5).max() < 3.6
    assert get_center_values(255, STRONG) == pytest.approx(get_center_values(255, WEAK), rel=0.01)
    gray = get_center_values(128, STRONG) / get_center_values(255, WEAK)
    assert 0 < gray.min() < 0.16 and 0.96 < gray.max() < 1.001 and np.median(gray) > 0.6


def test_photographs_are_translated_by_whole_pixels_in_every_direction_and_partly_erased():
    dots = np.zeros((2000, 9, 9), np.uint8)
    dots[:, 4, 4] = 255
    augmented = augment_images(TranslateAndErase(is_strong=True), dots, 1, 8)
    assert set(augmented.ravel()) == {0, 1} and set(augmented.nonzero()[0]) == {30, 31, 32, 39, 40, 41, 48, 49, 50}
    assert 0.03 < 1 - augmented.sum() / 2000 < 0.2
