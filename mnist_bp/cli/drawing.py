"""ASCII rendering of small images, which works over any SSH connection."""

from collections.abc import Sequence

import numpy as np

from mnist_bp.cli.output import get_terminal_width
from mnist_bp.data.dataset import Images, Inputs
from mnist_bp.utils.text import format_list

GRAY_LEVELS = np.array(list(" .:-=+*#%@"))
MAX_IMAGE_WIDTH = 38


def render_images(images: Sequence[Inputs], captions: Sequence[str]) -> list[str]:
    """Lay out `images` side by side, wrapping at the terminal width. A tabular sample is listed as values."""
    if images and images[0].ndim == 1:
        return [
            f"{caption}: {format_list([f'{value:g}' for value in row])}"
            for row, caption in zip(images, captions, strict=True)
        ]
    panels = [[caption, *_render_image(image)] for image, caption in zip(images, captions, strict=True)]
    panel_width = max((len(line) for panel in panels for line in panel), default=0) + 2
    per_row = max(1, (get_terminal_width() + 2) // panel_width)
    rows = (zip(*panels[start : start + per_row], strict=True) for start in range(0, len(panels), per_row))
    return ["".join(part.ljust(panel_width) for part in line).rstrip() for row in rows for line in row]


def _render_image(image: Images) -> list[str]:
    stride = -(-image.shape[1] // MAX_IMAGE_WIDTH)
    image = np.atleast_3d(image[::stride, ::stride]).mean(axis=2)
    # A character is twice as tall as it is wide, so it represents two pixel rows.
    pooled = np.pad(image, ((0, len(image) % 2), (0, 0))).reshape(-1, 2, image.shape[1]).mean(axis=1)
    return ["|" + "".join(row) + "|" for row in GRAY_LEVELS[(pooled * len(GRAY_LEVELS) / 256).astype(int)]]
