"""Write labeled synthetic images, rendered from MNIST's test digits: picture_set DIRECTORY SEED

Each file is named GROUP-KIND-NUMBER-TEXT, with _ between rows and x for a non-digit.
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.handwriting import NON_DIGITS, RARE_DIGIT_STYLES, create_glyph, extract_glyph
from benchmarks.renderings import BACKGROUNDS, LAYOUTS, RENDER_STYLES, render_digit, render_rows


def generate_images(images, labels, rng, single_count=650, number_count=240, other_count=180):
    """Yield the group, the kind, the text and the image."""
    unused_indices = iter(rng.permutation(len(labels)))
    for index in range(single_count):
        kind, digit = RENDER_STYLES[index % len(RENDER_STYLES)], next(unused_indices)
        yield "single", kind, labels[digit], render_digit(extract_glyph(images[digit]), kind, rng)
    for index in range(number_count):
        layout = [*LAYOUTS, "cramped"][index % (len(LAYOUTS) + 1)]
        row_count, min_length, max_length = LAYOUTS.get(layout, LAYOUTS["number"])
        rows = [list(islice(unused_indices, rng.integers(min_length, max_length + 1))) for _ in range(row_count)]
        tilt = rng.uniform(-35, 35) if layout == "tilted" else rng.normal(0, 2)
        glyphs = [[extract_glyph(images[digit]) for digit in row] for row in rows]
        text = "_".join("".join(map(str, labels[row])) for row in rows)
        yield "number", layout, text, render_rows(glyphs, rng.choice(BACKGROUNDS), rng, tilt, layout == "cramped")
    for index in range(other_count):
        name, (label, strokes) = list(RARE_DIGIT_STYLES.items())[index % len(RARE_DIGIT_STYLES)]
        yield (
            "hand",
            name.replace("-", " "),
            label,
            render_digit(create_glyph(strokes, rng), rng.choice(RENDER_STYLES), rng),
        )
        name, strokes = list(NON_DIGITS.items())[index % len(NON_DIGITS)]
        yield "other", name, "x", render_digit(create_glyph(strokes, rng), rng.choice(RENDER_STYLES), rng)


if __name__ == "__main__":
    import mnist_bp

    directory, (_, test) = Path(sys.argv[1]), mnist_bp.load_data("mnist")
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(int(sys.argv[2]))
    for index, (group, kind, text, image) in enumerate(generate_images(*test, rng)):
        image.save(directory / f"{group}-{kind}-{index}-{text}.{'jpg' if image.mode == 'RGB' else 'png'}")
