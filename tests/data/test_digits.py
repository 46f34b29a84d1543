from mnist_bp.data.dataset import Split
from mnist_bp.data.digits import MNIST_LAYOUT, detect_digit_layout, is_handwriting


def test_digits_of_any_size_are_distinguished_from_other_images(sample):
    x, y = sample.train.inputs, sample.train.labels
    assert detect_digit_layout(sample.train) == MNIST_LAYOUT
    assert detect_digit_layout(Split(x[:, 4:24, 4:24], y)).height > 0.9
    assert not detect_digit_layout(Split(x, 9 - y)) and not detect_digit_layout(Split(x.swapaxes(1, 2), y))
    assert not is_handwriting(x | 64)
