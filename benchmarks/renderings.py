"""Synthetic photos of digits, numbers and pages, for evaluating `predict`."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from benchmarks.handwriting import get_glyph_width

BACKGROUNDS = ("pen", "pencil", "shadow", "ruled", "grid", "table", "thumb", "chalk", "colored", "alpha")
RENDER_STYLES = (*BACKGROUNDS, "hairline", "edge", "scan")
# The row count, and the minimum and maximum number of digits per row.
LAYOUTS = {"number": (1, 2, 7), "tilted": (1, 3, 7), "column": (4, 1, 1), "rows": (3, 3, 6), "page": (6, 10, 10)}


def render_digit(glyph, kind, rng):
    width = get_glyph_width(glyph)
    if kind == "scan":
        size = 280 * rng.uniform(0.6, 0.9) / max(1, width)
        corner = 140 - size * width / 2, 140 - size / 2
        coverage = _draw_glyphs([(glyph, corner, size)], (280, 280), rng.uniform(8, 24))
        scan = rng.uniform(150, 255) * (1 - rng.uniform(0.3, 0.9) * coverage.reshape(28, 10, 28, 10).mean(axis=(1, 3)))
        return _to_image(scan + rng.normal(0, rng.uniform(0, 6), scan.shape))
    if kind == "edge":
        size = int(rng.integers(60, 300))
        shape = size + 40, int(size * width) + 40
        coverage = _draw_glyphs([(glyph, (20, 20), size)], shape, size * rng.uniform(0.02, 0.14))
        padding = [(0, 0) if rng.random() < 0.6 else tuple(rng.integers(0, 60, 2)) for _ in range(2)]
        cropped = coverage[ndimage.find_objects((coverage > 0.5).view(np.uint8))[0]]
        return _to_image(250 - 230 * np.pad(cropped, padding))
    shape = rng.integers(400, 1500 if kind == "hairline" else 800, 2)
    size = min(shape) * rng.uniform(0.25, 0.75) / max(1, width)
    corner = (shape[::-1] - (size * width, size)) * rng.uniform(0.3, 0.7, 2)
    stroke_width = rng.uniform(1, 2) if kind == "hairline" else max(2, size * rng.uniform(0.01, 0.09))
    return _simulate_photo(_draw_glyphs([(glyph, corner, size)], shape, stroke_width), kind, rng)


def render_rows(rows, kind, rng, tilt=0.0, is_cramped=False):
    """`rows` contains a list of glyphs for each row. With `is_cramped`, digits may touch."""
    size, placements = rng.uniform(45, 70) if len(rows) > 4 else rng.uniform(60, 150), []
    for index, row in enumerate(rows):
        x, y = rng.uniform(0, 0.2) * size, index * 1.7 * size
        for glyph in row:
            height = size * rng.uniform(0.85, 1.1) / max(1, get_glyph_width(glyph) / 1.2)
            placements.append((glyph, (x, y + (size - height) / 2 + rng.normal(0, 0.05) * size), height))
            gap = rng.uniform(-0.05, 0.2) if is_cramped else rng.uniform(0.15, 0.55)
            x += height * get_glyph_width(glyph) + size * gap
    extents = [np.add(corner, (height * get_glyph_width(glyph), height)) for glyph, corner, height in placements]
    right, bottom = np.max(extents, axis=0)
    shifted = [(glyph, np.add(corner, size / 2), height) for glyph, corner, height in placements]
    coverage = _draw_glyphs(shifted, (int(bottom + size), int(right + size)), max(2, size * rng.uniform(0.02, 0.09)))
    coverage = np.asarray(Image.fromarray(coverage).rotate(tilt, Image.Resampling.BILINEAR, expand=True))
    return _simulate_photo(np.pad(coverage, max(coverage.shape) // 8), kind, rng)


def _draw_glyphs(placements, shape, stroke_width):
    """Return each pixel's stroke coverage. Each of `placements` is (glyph, top left corner, height)."""
    canvas = Image.new("L", (2 * int(shape[1]), 2 * int(shape[0])))
    draw = ImageDraw.Draw(canvas)
    for glyph, corner, size in placements:
        for line in glyph:
            points = 2 * (line * size + corner)
            draw.line(points.ravel().tolist(), 255, round(2 * stroke_width))
            for x, y in points:
                box = x - stroke_width + 1, y - stroke_width + 1, x + stroke_width - 1, y + stroke_width - 1
                draw.ellipse(box, 255)
    return np.asarray(canvas.reduce(2), np.float32) / 255


def _simulate_photo(coverage, kind, rng):
    shape, coverage = coverage.shape, coverage[..., None]
    if kind == "alpha":
        return _to_image(np.concatenate([np.broadcast_to(rng.choice([0, 255]), (*shape, 3)), 255 * coverage], axis=2))
    if kind == "hairline":
        return _to_image(255 - 255 * coverage[..., 0])
    background = np.float32([(235, 235, 230), (170, 170, 172), (240, 225, 130), (200, 190, 170)][rng.integers(4)])
    color = np.float32([(25, 25, 30), (30, 50, 150)][rng.integers(2)])
    if kind == "pencil":
        color = background * rng.uniform(0.45, 0.7)
        coverage = coverage * (0.8 + 0.2 * _generate_smooth_noise(shape, 2, rng))
    elif kind == "chalk":
        background, color = rng.uniform(0, 60, 3), rng.uniform(190, 255, 3)
    elif kind == "colored":
        background = 245
        color = np.float32([(220, 30, 30), (30, 170, 60), (240, 150, 20), (60, 160, 240)][rng.integers(4)])
    page, (y, x) = np.full((*shape, 3), background, np.float32), np.indices(shape, np.float32)
    if kind in ("ruled", "grid"):
        page *= 1 - _draw_ruled_lines(x, y, kind == "grid", rng) * rng.uniform(0.15, 0.6) * np.float32([1.2, 1, 0.7])
    if rng.random() < 0.3:
        distance = np.hypot(x - rng.integers(shape[1]), y - rng.integers(shape[0]))
        page[distance < rng.uniform(1.5, min(shape) / 120 + 2)] = color
    if kind == "thumb":
        distance = np.hypot((x - shape[1] * rng.integers(2)) / 1.1, (y - shape[0] * rng.uniform(0.2, 0.8)) / 0.7)
        page[distance < 0.09 * min(shape)] = np.float32((190, 130, 105)) * rng.uniform(0.4, 1)
    page = page * (1 - coverage) + color * coverage
    if kind in ("shadow", "table"):
        page *= 1 - _draw_shadow(x, y, kind == "table", rng)
    page *= 0.85 + 0.08 * _generate_smooth_noise(shape, 400, rng)
    blur = rng.uniform(0.5, 1.5)
    return _to_image(ndimage.gaussian_filter(page, (blur, blur, 0)) + rng.normal(0, rng.uniform(1, 6), (*shape, 1)))


def _to_image(values):
    return Image.fromarray(np.clip(values, 0, 255).astype(np.uint8))


def _generate_smooth_noise(shape, size, rng):
    coarse = Image.fromarray(rng.standard_normal((shape[0] // size + 2, shape[1] // size + 2), np.float32))
    return np.asarray(coarse.resize(shape[::-1], Image.Resampling.BICUBIC)).clip(-1.5, 1)[..., None]


def _draw_ruled_lines(x, y, is_grid, rng):
    tilt, spacing, width = rng.uniform(-0.08, 0.08), rng.uniform(40, 120 if is_grid else 500), rng.uniform(1.5, 4)
    lines = (y + tilt * x + rng.uniform(0, spacing)) % spacing < width
    if is_grid:
        lines |= (x - tilt * y + rng.uniform(0, spacing)) % spacing < width
    return lines[..., None]


def _draw_shadow(x, y, is_table, rng):
    """Return the attenuation from a soft shadow, or from a dark table beyond one edge of the page."""
    angle = rng.integers(4) * np.pi / 2 + rng.uniform(-0.1, 0.1) if is_table else rng.uniform(0, 2 * np.pi)
    position = np.cos(angle) * (x / x.shape[1] - 0.5) + np.sin(angle) * (y / y.shape[0] - 0.5)
    start, softness, depth = (0.45, 0.002, 0.75) if is_table else rng.uniform((-0.2, 0.01, 0.25), (0.4, 0.1, 0.6))
    return (depth * (0.5 + 0.5 * np.tanh((position - start) / softness)))[..., None]
