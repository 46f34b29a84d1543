"""Write the large and unusual inputs that other benchmarks read: inputs DIRECTORY KIND..."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import mnist_bp
from benchmarks.handwriting import extract_glyph
from benchmarks.renderings import RENDER_STYLES, render_digit, render_rows

directory, kinds = Path(sys.argv[1]), sys.argv[2:]
(images, labels), (test_images, test_labels) = mnist_bp.load_data("mnist")
rng = np.random.default_rng(100)

if "300" in kinds:
    np.savez(directory / "300", x_train=images[:300], y_train=labels[:300], x_test=test_images, y_test=test_labels)
if "600000" in kinds:  # each copy is shifted, so that there are no duplicates
    np.savez(
        directory / "600000",
        x=np.vstack([np.roll(images, (n % 3, n // 3), (1, 2)) for n in range(10)]),
        y=np.tile(labels, 10),
    )
if "csv" in kinds:
    np.savetxt(directory / "train.csv", np.column_stack([labels, images.reshape(len(labels), -1)]), "%d", ",")
if "million" in kinds:
    rows = rng.normal(size=(1_000_000, 20))
    np.savetxt(
        directory / "million.csv", np.column_stack([rows, rows[:, :3].argmax(axis=1)]), ["%.4f"] * 20 + ["%d"], ","
    )
if "classes" in kinds:
    x, y = images[:40_000], np.arange(40_000) % 5000
    np.savez(directory / "classes", x_train=x[:20_000], y_train=y[:20_000], x_test=x[20_000:], y_test=y[20_000:])
if "png" in kinds:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (directory / f"png/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"png/{label}/{index}.png")
if "pictures" in kinds:
    (directory / "pictures").mkdir(exist_ok=True)
    for index in range(1000):
        image = render_digit(extract_glyph(test_images[index]), RENDER_STYLES[index % len(RENDER_STYLES)], rng)
        image.save(directory / f"pictures/{index}.{'jpg' if image.mode == 'RGB' else 'png'}")
    page = render_rows([list(map(extract_glyph, row)) for row in test_images[:60].reshape(6, 10, 28, 28)], "pen", rng)
    page.resize((4000, 3000)).save(directory / "page.jpg", quality=92)
