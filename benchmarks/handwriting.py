"""Strokes for synthetic images. A glyph is a list of polylines, each (points, 2), with height 1, at the origin."""

import numpy as np
from PIL import Image
from scipy import ndimage

# Styles that are rare in MNIST. Each stroke is x y pairs on a grid of height 10; ~ marks a curve.
RARE_DIGIT_STYLES = {
    "upstroke": ("1", ["0 5 4 0 3.6 10"]),
    "short upstroke": ("1", ["0 3 2.6 0 2.4 10"]),
    "footed": ("1", ["0 3 3 0 3 10", "0.4 10 5.6 10"]),
    "crossed": ("7", ["0 0 6 0 2 10", "1.5 5 6.5 5"]),
    "plain": ("7", ["0 0.4 6 0 3 10"]),
    "L-shaped": ("4", ["3 0 0 7 7 7", "4.6 5.4 4.4 9.6"]),
    "open": ("4", ["0.5 0 0 5 5 5", "5 0 5 10"]),
    "lifted bar": ("5", ["1 0.6 0.6 4.4", "~0.6 4.4 3.4 4 5.4 6.4 3.6 9.6 0 9", "2.4 0.2 7 0"]),
    "hooked": ("9", ["~5 1 2.4 0 0 2.4 2.2 4.8 5 3", "~5 0.6 5.2 6 3.6 9.6 0.4 9"]),
}
NON_DIGITS = {
    "A": ["0 10 3.5 0 7 10", "1.4 6.4 5.6 6.4"],
    "E": ["6 0 0 0 0 10 6 10", "0 5 5 5"],
    "H": ["0 0 0 10", "6 0 6 10", "0 5 6 5"],
    "K": ["0 0 0 10", "6 0 0 5 6 10"],
    "M": ["0 10 1 0 5 7 9 0 10 10"],
    "N": ["0 10 0 0 7 10 7 0"],
    "R": ["0 10 0 0", "~0 0 4 0.3 5.4 2.6 3.6 4.8 0 5", "1.4 5 6 10"],
    "W": ["0 0 3 10 6 3 9 10 12 0"],
    "X": ["0 0 8 10", "8 0 0 10"],
    "plus": ["5 0 5 10", "0 5 10 5"],
    "triangle": ["0 10 6 0 12 10 0 10"],
    "star": ["2 10 5 0 8 10 0 4 10 4 2 10"],
}


def extract_glyph(digit):
    """Return the skeleton of a 28x28 digit as a glyph."""
    image = Image.fromarray(np.pad(digit, 1)).resize((120, 120), Image.Resampling.BICUBIC)
    skeleton = _skeletonize_mask(np.asarray(image) > 110)
    offsets = ((0, 1), (1, -1), (1, 0), (1, 1))
    points = np.argwhere(skeleton)
    lines = [[(x, y), (x + dx, y + dy)] for y, x in points for dy, dx in offsets if skeleton[y + dy, x + dx]]
    return _normalize_glyph(np.array(lines, float))


def create_glyph(strokes, rng):
    """Apply a random slant, width and warp, so that each call imitates a different writer."""
    slant, x_scale, lines = rng.uniform(-0.25, 0.1), rng.uniform(0.8, 1.2), []
    warp = rng.normal(0, 0.25, (2, 2))
    for stroke in strokes:
        points = np.array(stroke.lstrip("~").split(), float).reshape(-1, 2)
        points = ndimage.zoom(points, (8, 1), order=3 if stroke[0] == "~" else 1, mode="nearest")
        points += np.sin(points[:, ::-1] / 2.5) @ warp + rng.normal(0, 0.12, 2)
        lines.append(np.column_stack([x_scale * points[:, 0] + slant * points[:, 1], points[:, 1]]))
    return _normalize_glyph(lines)


def get_glyph_width(glyph):
    return max(line[:, 0].max() for line in glyph)


def _normalize_glyph(lines):
    points = np.vstack(lines)
    return [(line - points.min(axis=0)) / np.ptp(points[:, 1]) for line in lines]


def _skeletonize_mask(mask):
    """Zhang and Suen's thinning."""
    offsets = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
    for iteration in range(20):
        ring = np.array([np.roll(mask, (-dy, -dx), (0, 1)) for dy, dx in offsets])
        up, right, down, left = np.roll(ring[::2], 2 * (iteration % 2), axis=0)
        neighbor_count, transition_count = ring.sum(axis=0), (~ring & np.roll(ring, -1, axis=0)).sum(axis=0)
        is_removable = (neighbor_count >= 2) & (neighbor_count <= 6) & (transition_count == 1)
        mask = mask & ~(is_removable & ~(right & down & (up | left)))
    return mask
