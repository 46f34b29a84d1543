"""Segmenting the foreground into digits and rows.

Connected components are labeled and filtered, fragments are merged, touching digits are split, and the digits are
sorted into reading order. Where geometry is inconclusive, the segmentation with the higher digit score is chosen.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mnist_bp.ocr.binarization import Foreground, Grayscale, Mask, apply_dilation

EIGHT_CONNECTIVITY = np.ones((3, 3), bool)
GLOBAL_THRESHOLD = 0.25  # of the foreground's 90th percentile; lower contrast is never part of a stroke
LOCAL_THRESHOLD, LOCAL_RADIUS = 0.5, 3  # a stroke ends at this fraction of the maximum contrast within this radius
MIN_RELATIVE_CONTRAST = 0.35  # of the text's; a fainter component is bleed-through or dirt
MIN_RELATIVE_BACKGROUND = 0.35  # of the text's background brightness; a darker background is outside the page
MIN_SIGNAL_TO_NOISE = 1.3
MIN_STROKE_ELONGATION = 2.5  # size divided by stroke width
MAX_STRAIGHT_SPREAD = 0.12  # the minor axis's standard deviation, relative to the major axis's
OUTLIER_RATIO = 2.2  # at the image edge, a component that differs from the text by this factor is a thumb or the desk
MAX_ROW_OFFSET = 0.3  # fraction of the text size
FULL_COVERAGE = 0.95
INTERIOR_FRACTION = 0.5  # a frame has no pixels in this central fraction of its bounding box
MAX_COMPONENTS = 2000

HIGH_SCORE, LOW_SCORE = 0.75, 0.45
SCORE_MARGIN = 0.1

# Lengths are fractions of a digit's size.
MAX_NOISE_SIZE = 0.12
MIN_DIGIT_SIZE, MAX_DIGIT_SIZE = 0.42, 1.4  # relative to the other digits
MAX_GAP, SMALL_GAP = 0.3, 0.1  # between the fragments of one digit
MIN_FULL_HEIGHT = 0.6  # a component of this height could be a complete digit
MIN_DIGIT_WIDTH = 0.15
ROW_TOLERANCE, MAX_ROW_STEP = 0.25, 0.6  # vertical offsets: for estimating the row angle, and within one row
MIN_SPACE_GAP, CERTAIN_SPACE_GAP = 0.7, 1.8
SPACE_GAP_RATIO = 1.7  # relative to the row's median gap

# Aspect ratios are width divided by height.
MIN_DASH_ASPECT = 2.2
MAX_DIGIT_ASPECT, MIN_PAIR_ASPECT = 1.4, 0.9
MIN_ISOLATED_PAIR_ASPECT = 1.25  # larger, because an image of a single digit is often stretched to a square

CUT_COUNT, CUT_SLANTS = 5, (0, 0.3)
MAX_TOUCHING_DIGITS = 6
GAP_SAMPLE_POINTS = 150  # per component, enough to measure a gap
MAX_SAMPLED_COMPONENTS = 12  # enough to estimate the digits' size or rotation
ROW_ANGLES = np.radians(np.arange(-50, 51, 2))


class BoundingBox(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True, eq=False)
class Component:
    """A connected component, or the result of merging or splitting some."""

    points: np.ndarray  # (2, area): the x and y of each pixel
    contrast: float
    stroke_width: float
    is_at_edge: bool = False

    @cached_property
    def box(self) -> BoundingBox:
        return BoundingBox(*self.points.min(axis=1).tolist(), *(self.points.max(axis=1) + 1).tolist())

    @property
    def width(self) -> int:
        return self.box.right - self.box.left

    @property
    def height(self) -> int:
        return self.box.bottom - self.box.top

    @property
    def size(self) -> int:
        return max(self.width, self.height)

    @property
    def area(self) -> int:
        return int(self.points.shape[1])

    @property
    def is_blob(self) -> bool:
        return self.size < MIN_STROKE_ELONGATION * self.stroke_width

    @cached_property
    def is_straight(self) -> bool:
        minor_variance, major_variance = np.linalg.eigvalsh(np.cov(self.points, bias=True))
        stroke_variance = self.stroke_width**2 / 12  # the minor variance of a perfectly straight stroke
        return bool(minor_variance < MAX_STRAIGHT_SPREAD**2 * major_variance + stroke_variance)

    def __add__(self, other: "Component") -> "Component":
        larger = max(self, other, key=lambda component: component.area)
        points = np.hstack([self.points, other.points])
        return Component(points, larger.contrast, larger.stroke_width, larger.is_at_edge)

    def select_points(self, mask: Mask) -> "Component":
        return Component(self.points[:, mask], self.contrast, self.stroke_width)


Scorer = Callable[[Component], float]  # returns about 1 for a well-formed digit, and less for anything else


def find_components(foreground: Foreground) -> list[Component]:
    contrast, noise_floor, edge_mask, background = foreground
    values = contrast[(contrast > noise_floor) & ~edge_mask]
    threshold = max(noise_floor, GLOBAL_THRESHOLD * (np.percentile(values, 90) if len(values) else contrast.max()))
    # The local threshold keeps faint pencil strokes next to dark pen strokes.
    binary = contrast > np.maximum(threshold, LOCAL_THRESHOLD * apply_dilation(contrast, LOCAL_RADIUS))
    labels, count = ndimage.label(binary, EIGHT_CONNECTIVITY)
    contrasts = _measure_contrasts(labels[binary], contrast[binary], count)
    areas = np.bincount(labels[binary], minlength=count + 1) * (contrasts > MIN_SIGNAL_TO_NOISE * noise_floor)
    slices, components, along_edge = ndimage.find_objects(labels), [], set()
    for label in np.argsort(-areas)[: min(MAX_COMPONENTS, np.count_nonzero(areas > 2))]:
        rows, columns = slices[label - 1]
        mask = labels[rows, columns] == label
        y, x = np.nonzero(mask)
        is_at_edge = min(rows.start, columns.start, len(binary) - rows.stop, binary.shape[1] - columns.stop) < 1
        points = np.stack([x + columns.start, y + rows.start])
        components.append(Component(points, float(contrasts[label]), measure_stroke_width(mask), is_at_edge))
        if edge_mask[rows, columns][mask].mean() > 0.5:
            along_edge.add(components[-1])
    components = _remove_border_artifacts(components, along_edge, contrast.shape)
    min_contrast = MIN_RELATIVE_CONTRAST * compute_weighted_median([c.contrast for c in components], components)
    brightness = {c: float(np.median(background[c.points[1], c.points[0]])) for c in components}
    min_brightness = MIN_RELATIVE_BACKGROUND * compute_weighted_median(list(brightness.values()), components)
    return [c for c in components if c.contrast > min_contrast and (brightness[c] >= min_brightness or c in along_edge)]


def create_rotation(angle: float) -> np.ndarray:
    """Return the matrix that makes a row at `angle` radians horizontal."""
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def measure_stroke_width(mask: Mask) -> float:
    """A stroke's area is its width times its length, and its perimeter is about twice its length."""
    padded = np.pad(mask, 1)
    perimeter = np.count_nonzero(padded[1:] != padded[:-1]) + np.count_nonzero(padded[:, 1:] != padded[:, :-1])
    return float(2 * np.count_nonzero(mask) / (perimeter * np.pi / 4))  # pixel edges overestimate a diagonal


def compute_weighted_median(values: list[float], components: list[Component]) -> float:
    """The weights let one long, high-contrast component outweigh any number of noise components."""
    weights = [c.size * c.area / c.stroke_width * c.contrast**2 for c in components]
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf")) if components else 0.0


def _measure_contrasts(labels: np.ndarray, contrast: Grayscale, count: int) -> Grayscale:
    """Return each component's mean contrast, weighted toward the center of its strokes."""
    weights = np.square(contrast)
    return np.bincount(labels, weights * contrast, count + 1) / (np.bincount(labels, weights, count + 1) + 1e-12)


def _remove_border_artifacts(
    components: list[Component], along_edge: set[Component], shape: tuple[int, ...]
) -> list[Component]:
    """Remove frames, page edges and objects outside the page. `along_edge` lie mostly in Foreground.edge_mask."""
    height, width = shape

    def is_tightly_cropped(component: Component) -> bool:
        min_width = INTERIOR_FRACTION * min(width, height * (1 + component.is_straight * OUTLIER_RATIO))
        return component.height > INTERIOR_FRACTION * height and component.width > min_width

    components = [component for component in components if not _is_frame(component, components[:50])]
    text = [c for c in components if not c.is_blob and (not c.is_at_edge or is_tightly_cropped(c))]
    text = text or [c for c in components if c not in along_edge and c.width < FULL_COVERAGE * width]
    if not text:
        return []
    size = compute_weighted_median([c.size for c in text], text)
    max_stroke_width = OUTLIER_RATIO * compute_weighted_median([c.stroke_width for c in text], text)

    def are_adjacent(first: Component, second: Component) -> bool:
        left, top, _, bottom = np.abs(np.subtract(first.box, second.box))
        return bool(left < OUTLIER_RATIO * size and max(top, bottom) < MAX_ROW_OFFSET * size)

    def is_edge_text(component: Component) -> bool:
        """A straight component at the edge must be a 1 next to other text, or a fragment of cropped text."""
        if component in text:
            return component.stroke_width < max_stroke_width or component not in along_edge
        if component.stroke_width > max_stroke_width:
            return False
        if component.is_straight or component in along_edge:
            return any(are_adjacent(component, c) or (c.is_at_edge and component.size < 1.1 * size) for c in text)
        return True

    return [component for component in components if not component.is_at_edge or is_edge_text(component)]


def _is_frame(component: Component, others: list[Component]) -> bool:
    """Whether it follows its bounding box and encloses text, as a drawn box or the desk around a page does."""
    left, top, right, bottom = component.box
    enclosed = [
        c for c in others if left < c.box.left < c.box.right < right and top < c.box.top < c.box.bottom < bottom
    ]
    if not any(not other.is_blob and other.area > component.size for other in enclosed):
        return False
    x, y = component.points
    distance = np.maximum(np.abs(2 * (x - left) / component.width - 1), np.abs(2 * (y - top) / component.height - 1))
    return bool((distance > INTERIOR_FRACTION).mean() > FULL_COVERAGE)


def merge_fragments(components: list[Component], score: Scorer) -> list[Component]:
    """Merge agglomeratively, nearest pair first, until no pair qualifies."""
    size = compute_weighted_median([c.size for c in components], components)
    components = [c for c in components if c.size > size * MAX_NOISE_SIZE / 3]
    # Several high-scoring digits bound the size of the rest. Straight strokes are excluded: any may score as a 1.
    sampled = components[:MAX_SAMPLED_COMPONENTS] if len(components) > 2 else []
    digit_sizes = [c.size for c in sampled if not c.is_straight and score(c) > HIGH_SCORE]
    max_size = MAX_DIGIT_SIZE * float(np.median(digit_sizes)) if len(digit_sizes) > 2 else np.inf
    gaps = _measure_gaps(components, components)
    while gaps:
        first, second = pair = min(gaps, key=gaps.__getitem__)
        gap, merged = gaps.pop(pair), first + second
        is_small_enough = merged.size < max(max_size, 1.1 * first.size, 1.1 * second.size)
        if is_small_enough and _should_merge(first, second, merged, gap, score):
            components = [component for component in components if component not in pair]
            gaps = {key: gap for key, gap in gaps.items() if first not in key and second not in key}
            gaps |= _measure_gaps([merged], components)
            components.append(merged)
    return components


def select_digits(components: list[Component]) -> list[Component]:
    """Discard dots, dashes and small text."""
    strokes = [c for c in components if not c.is_blob and not (c.is_straight and _is_dash_shaped(c))]
    height = compute_weighted_median([c.height for c in strokes], strokes)
    return [c for c in strokes if c.height > MIN_DIGIT_SIZE * height]


def split_touching_digits(
    component: Component, score: Scorer, is_isolated: bool, max_count: int = MAX_TOUCHING_DIGITS
) -> list[Component]:
    """Split a wide component from the left, recursively, if it scores higher as several digits."""
    height, min_aspect = component.height, MIN_ISOLATED_PAIR_ASPECT if is_isolated else MIN_PAIR_ASPECT
    if (
        max_count < 2
        or not min_aspect < component.width / height < MAX_TOUCHING_DIGITS
        or score(component) > HIGH_SCORE
    ):
        return [component]
    (x, y), best_score, best_pair = component.points, score(component) + 2 * SCORE_MARGIN, None
    for slant in CUT_SLANTS:
        positions = np.rint(x + slant * y).astype(int)
        positions -= positions.min()
        profile, margin = np.bincount(positions), round(MIN_DIGIT_WIDTH * height)
        # The candidate cuts are the minima of the projection profile in CUT_COUNT intervals.
        allowed_cuts = np.arange(margin, min(len(profile) - margin, round(MAX_DIGIT_ASPECT * height)))
        for interval in filter(len, np.array_split(allowed_cuts, CUT_COUNT)):
            is_left = positions <= interval[profile[interval].argmin()]
            left, right = component.select_points(is_left), component.select_points(~is_left)
            are_full_height = right.area and min(left.height, right.height) > MIN_FULL_HEIGHT * height
            if are_full_height and not (left.is_straight and right.is_straight):
                right_score = score(right) if right.width < MAX_DIGIT_ASPECT * right.height else HIGH_SCORE
                if (pair_score := (score(left) + right_score + min(score(left), right_score)) / 3) > best_score:
                    best_score, best_pair = pair_score, (left, right)
    if best_pair is None:
        return [component]
    return [best_pair[0], *split_touching_digits(best_pair[1], score, False, max_count - 1)]


def estimate_row_angle(digits: list[Component]) -> float:
    """Return the angle along which most digits align, with a bias toward horizontal."""
    centers, tolerance = _get_centers(digits), ROW_TOLERANCE * _get_median_size(digits)
    dx, dy = centers[:, :, None] - centers[:, None]
    offsets = (dy * np.cos(angle) - dx * np.sin(angle) for angle in ROW_ANGLES)
    alignment = np.array([np.exp(-np.square(offset / tolerance)).sum() - len(digits) for offset in offsets])
    return float(ROW_ANGLES[np.argmax((alignment + 0.1) * np.sqrt(np.cos(ROW_ANGLES)))])


def group_into_rows(digits: list[Component], angle: float) -> list[list[Component]]:
    """From left to right, append each digit to the row whose end is vertically nearest, so rows may curve."""
    (x, y), size = create_rotation(angle) @ _get_centers(digits), _get_median_size(digits)
    rows: list[list[int]] = []
    for index in np.argsort(x):
        steps = [abs(y[index] - y[row[-2:]].mean()) for row in rows]
        if steps and min(steps) < MAX_ROW_STEP * size:
            rows[int(np.argmin(steps))].append(index)
        else:
            rows.append([index])
    return [[digits[index] for index in row] for row in sorted(rows, key=lambda row: y[row].mean())]


def detect_spaces(row: list[Component], angle: float) -> list[bool]:
    """Return, for each pair of consecutive digits, whether a space separates them."""
    positions = [create_rotation(angle)[0] @ digit.points for digit in row]
    gaps = np.array([right.min() - left.max() for left, right in pairwise(positions)]) / _get_median_size(row)
    median_gap = np.sort(gaps)[(len(gaps) - 1) // 2] if len(gaps) else 0
    return list((gaps > min(CERTAIN_SPACE_GAP, max(MIN_SPACE_GAP, SPACE_GAP_RATIO * median_gap))).tolist())


def _should_merge(first: Component, second: Component, merged: Component, gap: float, score: Scorer) -> bool:
    small, large = sorted((first, second), key=lambda component: component.size)
    gap = (gap - 1) / merged.size
    if small.size < MAX_NOISE_SIZE * large.size or small.is_blob:
        return gap < SMALL_GAP * (1 + large.is_blob) and (small.size > large.stroke_width or gap < SMALL_GAP / 2)
    if gap > MAX_GAP or (merged.width > MAX_DIGIT_ASPECT * merged.height and gap > SMALL_GAP):
        return False
    # A fragment that cannot be a digit, such as the bar of a 5, is merged unless that lowers the score.
    if small.size < MIN_DIGIT_SIZE * large.size or _is_dash_shaped(small) or _is_dash_shaped(large):
        return gap < SMALL_GAP / 2 or score(merged) > score(large) - 2 * SCORE_MARGIN or _is_dash_shaped(large)
    min_score = min(score(first), score(second))
    if min(first.height, second.height) > MIN_FULL_HEIGHT * merged.height:  # side by side
        is_compact = gap < 2 * SMALL_GAP and merged.width < MAX_DIGIT_ASPECT * merged.height
        return is_compact and score(merged) > max(LOW_SCORE, min_score + SCORE_MARGIN)
    if first.is_straight or second.is_straight or gap < SMALL_GAP / 2:
        return score(merged) > min(min_score, HIGH_SCORE) - (SCORE_MARGIN if gap > SMALL_GAP else LOW_SCORE)
    return score(merged) > min_score + SCORE_MARGIN * (gap > SMALL_GAP)


def _is_dash_shaped(component: Component) -> bool:
    return component.width > MIN_DASH_ASPECT * component.height


def _measure_gaps(sources: list[Component], targets: list[Component]) -> dict[tuple[Component, Component], float]:
    """Return the distance in pixels of each pair whose bounding boxes are within MAX_GAP."""
    if not sources or not targets:
        return {}
    a, b = np.array([c.box for c in sources])[:, None], np.array([c.box for c in targets])[None]
    box_gaps = np.maximum(a[..., :2] - b[..., 2:], b[..., :2] - a[..., 2:]).max(axis=2)
    merged_sizes = (np.maximum(a[..., 2:], b[..., 2:]) - np.minimum(a[..., :2], b[..., :2])).max(axis=2)
    indices = np.argwhere(box_gaps < MAX_GAP * merged_sizes)
    pairs = [(sources[i], targets[j]) for i, j in indices if sources is not targets or i < j]
    return {pair: _measure_distance(*pair) for pair in pairs}


def _measure_distance(first: Component, second: Component) -> float:
    a, b = (component.points[:, :: 1 + component.area // GAP_SAMPLE_POINTS] for component in (first, second))
    return float(np.sqrt(np.square(a[:, :, None] - b[:, None]).sum(axis=0).min()))


def _get_centers(digits: list[Component]) -> np.ndarray:
    boxes = np.array([digit.box for digit in digits]).T
    return np.asarray((boxes[:2] + boxes[2:]) / 2)


def _get_median_size(digits: list[Component]) -> float:
    return float(np.median([digit.size for digit in digits]))
