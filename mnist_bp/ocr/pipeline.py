"""Detecting every digit in an image. A single digit needs no special case."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from mnist_bp.data.dataset import Images
from mnist_bp.data.digits import MNIST_LAYOUT
from mnist_bp.data.schema import DigitLayout
from mnist_bp.ocr import segmentation
from mnist_bp.ocr.binarization import extract_foreground, is_dark_on_light
from mnist_bp.ocr.normalization import is_normalized, normalize_digit, remove_upstroke
from mnist_bp.ocr.novelty import compute_novelty_score
from mnist_bp.ocr.segmentation import HIGH_SCORE, LOW_SCORE, SCORE_MARGIN, BoundingBox, Component

INITIAL_IMAGE_SIZE, MAX_IMAGE_SIZE = 400, 1600  # the working resolution doubles while the digits are too small
MIN_IMAGE_SIZE = 96  # a smaller image is upsampled, so that its stroke width can be measured and adjusted
MIN_DIGIT_PIXELS = 36
MIN_DIGIT_FRACTION = 0.012  # of the image's longer side
MIN_ROTATION_ANGLE = np.radians(8)
ROTATION_BONUS = 0.15  # score per radian, since digits in a sloped row are more often rotated than upright
MAX_HALO_CONTRAST = 0.35
MAX_CLUTTER_RATIO = 0.25  # the area of non-digit components, relative to that of the digits
# A component's score is the model's similarity, minus penalties for novelty and for thick strokes.
NOVELTY_WEIGHT = 3.0
MAX_STROKE_FRACTION, STROKE_PENALTY_WEIGHT = 0.22, 4.0  # stroke width as a fraction of the component's size
MAX_STEM_SCORE = 0.8  # for a 1 whose upstroke was removed


class Digit(NamedTuple):
    image: Images
    box: BoundingBox
    separator: str  # precedes the digit in the text: "", a space or a newline
    score: float  # about 1 for a well-formed digit


class Detection(NamedTuple):
    digits: list[Digit]
    is_ambiguous: bool = False  # whether touching digits were split, or other components lie among the digits
    contrast: float = 1

    @property
    def score(self) -> float:
        scores = [digit.score for digit in self.digits]
        return float(np.mean(scores)) - SCORE_MARGIN * self.is_ambiguous if scores else 0


@dataclass(frozen=True)
class DigitDetector:
    shape: tuple[int, ...]
    layout: DigitLayout
    classify: Callable[[Images], tuple[int, float]]  # returns the model's label, and a similarity of up to about 1

    def detect_digits(self, image: Image.Image) -> Detection:
        for pixels in (np.asarray(image), 255 - np.asarray(image)):
            if is_normalized(pixels, self.shape, self.layout):
                _, score = self._score_image(pixels, pixels if self.layout == MNIST_LAYOUT else None)
                return Detection([Digit(pixels, BoundingBox(0, 0, *image.size), "", score)])
        # If the more likely polarity scores poorly, try the other.
        inverted = ImageOps.invert(image)
        likely, unlikely = (image, inverted) if is_dark_on_light(image) else (inverted, image)
        first = self._detect_dark_digits(likely)
        if first.score > HIGH_SCORE:
            return first
        second = self._detect_dark_digits(unlikely)
        # In the wrong polarity, the faint halo next to a stroke can be classified as a 1.
        is_text = second.contrast > MAX_HALO_CONTRAST or any(self.classify(d.image)[0] != 1 for d in second.digits)
        return second if is_text and second.score > max(first.score + SCORE_MARGIN, HIGH_SCORE) else first

    def _detect_dark_digits(self, image: Image.Image) -> Detection:
        normalize_and_score = cache(self._normalize_and_score)

        def score(component: Component, angle: float = 0) -> float:
            return normalize_and_score(component, angle)[1]

        fragments, scale = _extract_components(image)
        components = segmentation.merge_fragments(fragments, score)
        min_size = MIN_DIGIT_FRACTION * max(image.size)
        candidates = [c for c in segmentation.select_digits(components) if c.size * scale > min_size]
        # A low-scoring component at the image edge is more likely an object outside the page.
        candidates = [c for c in candidates if not c.is_at_edge or score(c) > LOW_SCORE] or candidates
        if not candidates:
            return Detection([])
        row_angle = segmentation.estimate_row_angle(candidates)
        angle = _estimate_digit_angle(candidates, row_angle, score)
        score_upright, is_isolated = partial(score, angle=angle), len(candidates) == 1
        segments = [s for c in candidates for s in segmentation.split_touching_digits(c, score_upright, is_isolated)]

        digits: list[Digit] = []
        for row in segmentation.group_into_rows(segments, row_angle):
            spaces = [" " if has_space else "" for has_space in segmentation.detect_spaces(row, row_angle)]
            for segment, separator in zip(row, ["\n" if digits else "", *spaces], strict=True):
                pixels, digit_score = normalize_and_score(segment, angle)
                box = BoundingBox(*(round(edge * scale) for edge in segment.box))
                digits.append(Digit(pixels, box, separator, digit_score))
        rejected = [component for component in components if component not in candidates]
        is_ambiguous = len(segments) != len(candidates) or _is_cluttered(candidates, rejected)
        return Detection(digits, is_ambiguous, max(segment.contrast for segment in segments))

    def _normalize_and_score(self, component: Component, angle: float) -> tuple[Images, float]:
        image = normalize_digit(component, self.shape, self.layout, angle)
        mnist_image = (
            image if self.layout == MNIST_LAYOUT else normalize_digit(component, (28, 28), MNIST_LAYOUT, angle)
        )
        label, score = self._score_image(image, mnist_image)
        may_be_one = label in (4, 7) or score < (HIGH_SCORE if label == 1 else LOW_SCORE)
        if may_be_one and (stem := remove_upstroke(component, angle)):
            image = normalize_digit(stem, self.shape, self.layout, angle)
            score = min(self.classify(image)[1], MAX_STEM_SCORE)
        excess_width = max(0, component.stroke_width / component.size - MAX_STROKE_FRACTION)
        return image, score - STROKE_PENALTY_WEIGHT * excess_width

    def _score_image(self, image: Images, mnist_image: Images | None) -> tuple[int, float]:
        label, similarity = self.classify(image)
        novelty_score = 0 if mnist_image is None else compute_novelty_score(mnist_image, label)
        return label, similarity - NOVELTY_WEIGHT * novelty_score


def _extract_components(image: Image.Image, working_size: int = INITIAL_IMAGE_SIZE) -> tuple[list[Component], float]:
    """Return the components, and the scale from their coordinates to the image's."""
    size = max(image.size)
    if size < MIN_IMAGE_SIZE:
        factor = -(-MIN_IMAGE_SIZE // size)
        resized = image.resize((image.width * factor, image.height * factor), Image.Resampling.BICUBIC)
    else:
        resized = image.reduce(-(-size // working_size))
    components = segmentation.find_components(extract_foreground(np.asarray(resized.filter(ImageFilter.BoxBlur(0.6)))))
    digits = segmentation.select_digits(components)
    if working_size < size and (not digits or np.median([digit.size for digit in digits]) < MIN_DIGIT_PIXELS):
        return _extract_components(image, 2 * working_size)
    return components, size / max(resized.size)


def _estimate_digit_angle(
    digits: list[Component], row_angle: float, score: Callable[[Component, float], float]
) -> float:
    """The digits of a sloped row may be rotated with it, or upright."""
    angles = (0, row_angle / 2, row_angle) if abs(row_angle) > MIN_ROTATION_ANGLE else (0,)
    scores = [np.mean([score(digit, a) for digit in digits[: segmentation.MAX_SAMPLED_COMPONENTS]]) for a in angles]
    return angles[int(np.argmax(scores + ROTATION_BONUS * np.abs(angles)))]


def _is_cluttered(digits: list[Component], rejected: list[Component]) -> bool:
    """Whether the rejected area is large, or part of it lies between the digits, as a decimal point or a minus does."""
    left, top, right, bottom = sum(digits[1:], digits[0]).box
    stroke_width = float(np.median([digit.stroke_width for digit in digits]))
    between = [c for c in rejected if left < c.box.left < right and top < c.box.top < bottom + stroke_width]
    has_punctuation = len(digits) > 1 and any(c.area > 0.7 * stroke_width**2 for c in between)
    return has_punctuation or sum(c.area for c in rejected) > MAX_CLUTTER_RATIO * sum(c.area for c in digits)
