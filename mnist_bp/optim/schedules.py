"""The learning rate and the augmentation strength, as functions of the step alone."""

from mnist_bp.config import TrainingConfig

WARMUP_FRACTION = 0.05
MIN_WARMUP_STEPS = 60  # a short run diverges with a warmup of a few steps


def compute_learning_rates(config: TrainingConfig, steps: range, total_steps: int) -> list[float]:
    assert config.lr is not None
    if config.schedule == "constant":
        return [config.lr] * len(steps)
    warmup_steps = max(WARMUP_FRACTION * total_steps, min(MIN_WARMUP_STEPS, total_steps / 3))
    decay_steps = total_steps - warmup_steps
    return [config.lr * min(1, (step + 1) / warmup_steps, ((total_steps - step) / decay_steps) ** 2) for step in steps]


def compute_augmentation_strength(config: TrainingConfig, progress: float) -> float:
    """Weaker augmentation at the end adapts the network to the images that it will be evaluated on."""
    return config.distortion * (1 - config.distortion_fade * max(0, 2 * progress - 1))
