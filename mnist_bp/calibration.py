"""Adjusting the trained logits: class weights, and then temperature scaling.

Temperature scaling is from Guo, Pleiss, Sun and Weinberger 2017, arXiv 1706.04599.

Training moves the outputs to their targets, such as 0.8 under label smoothing, whatever the accuracy. Multiplying
the logits by one factor changes no prediction, but can make the softmax's confidence match the accuracy.
"""

import numpy as np

from mnist_bp.arrays import Array, Indices
from mnist_bp.nn.losses import compute_softmax

MIN_FACTOR, MAX_FACTOR = 1 / 64, 64.0
BISECTION_STEPS = 12
MIN_DOMINANT_FRACTION = 0.9  # of the samples, in the majority class
TARGET_RECALL = 2 / 3  # of the other classes, on average
STRENGTHS = np.linspace(0, 1, 21)


def fit_inverse_temperature(logits: Array, class_indices: Indices, sample_weights: Array | None = None) -> float:
    """Return the factor that minimizes the cross-entropy of the true classes."""
    weighted = logits if sample_weights is None else logits * sample_weights
    # One pseudo-sample has a uniform label. Without it, the best factor on samples with no errors is infinite.
    smoothing = 1 / (1 + (len(class_indices) if sample_weights is None else sample_weights.sum()))
    true_sum = weighted[class_indices, np.arange(len(class_indices))].sum()
    target_sum = (1 - smoothing) * true_sum + smoothing * weighted.mean(axis=0).sum()
    low, high = MIN_FACTOR, MAX_FACTOR
    for _ in range(BISECTION_STEPS):
        middle = (low * high) ** 0.5
        is_overconfident = np.vdot(compute_softmax(middle * logits), weighted) > target_sum  # the sign of ∂E/∂factor
        low, high = (low, middle) if is_overconfident else (middle, high)
    return float((low * high) ** 0.5)


def has_dominant_class(class_counts: Array) -> bool:
    return bool(class_counts.max() >= MIN_DOMINANT_FRACTION * class_counts.sum())


def fit_class_offsets(logits: Array, class_indices: Indices, class_counts: Array, mode: str) -> Array | None:
    """Return what to add to each class's logit, or None. `mode` is --class-weight, and the counts are of training.

    Adding τ log(1 / count) to calibrated logits has the effect of weighting the loss by (1 / count)^τ, but τ can be
    chosen after training: Menon et al. 2021, arXiv 2007.07314. "balanced" is τ = 1. "auto" acts only if one class
    dominates, and takes the least τ that reaches TARGET_RECALL, since a higher τ raises the error rate.
    """
    if mode == "none" or (mode == "auto" and not has_dominant_class(class_counts)):
        return None
    log_weights = np.log(class_counts.max() / np.where(class_counts, class_counts, class_counts.max()))
    offsets: Array = log_weights / fit_inverse_temperature(logits, class_indices)
    if mode == "balanced":
        return offsets
    counts, majority = np.bincount(class_indices, minlength=len(logits)), class_counts.argmax()
    if not (is_minority := (counts > 0) & (np.arange(len(counts)) != majority)).any():
        return None
    for strength in STRENGTHS:
        predicted = (logits + strength * offsets[:, None]).argmax(axis=0)
        recalls = np.bincount(class_indices[predicted == class_indices], minlength=len(counts)) / np.maximum(counts, 1)
        if recalls[is_minority].mean() >= TARGET_RECALL:
            break
    # It is worth the errors only if the network ranks the minority's samples higher by more than chance.
    is_flagged, is_rare = predicted != majority, class_indices != majority
    rate = is_flagged.mean()
    is_learnable = is_flagged[is_rare].mean() > rate + 2 * np.sqrt(rate * (1 - rate) / is_rare.sum())
    return strength * offsets if strength and is_learnable else None
