"""Digit detection, tested end to end through `predict`."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

import mnist_bp
from benchmarks.handwriting import NON_DIGITS, RARE_DIGIT_STYLES, create_glyph, extract_glyph
from benchmarks.renderings import BACKGROUNDS, RENDER_STYLES, render_digit, render_rows
from mnist_bp.inference import predict_files
from tests.ocr.drawing import draw_three


@pytest.fixture
def predict(cli, accurate_run):
    return lambda *arguments: cli.json("predict", "--run", accurate_run, *arguments)


def test_synthetic_photos(predict, sample):
    rng, labels = np.random.default_rng(1), sample.train.labels[: 5 * len(RENDER_STYLES)]
    for index, kind in enumerate(5 * RENDER_STYLES):
        render_digit(extract_glyph(sample.train.inputs[index]), kind, rng).save(f"{index}.png", compress_level=0)
    assert ([record["label"] for record in predict(".")] == labels).mean() >= 0.9


@pytest.mark.parametrize("invert", [0, 255])
def test_mnist_images_reach_the_network_unchanged(tmp_path, accurate_run, sample, invert):
    for index, pixels in enumerate(sample.test.inputs[:100]):
        Image.fromarray(pixels ^ invert).save(f"{index}.png")
    predictions, _ = predict_files(mnist_bp.load(accurate_run), [tmp_path])
    np.testing.assert_array_equal([p.segments[0].network_input for p in predictions], sample.test.inputs[:100])


def test_blank_images(predict):
    rng = np.random.default_rng(0)
    shaded = np.linspace(120, 230, 500) + rng.normal(0, 4, (400, 500))
    dotted, ruled = shaded.copy(), shaded.copy()
    dotted[200:205, 200:205] = 20
    ruled[::50] *= 0.6
    for index, values in enumerate([np.zeros((28, 28)), np.full((1, 1), 255), shaded, dotted, ruled]):
        Image.fromarray(values.astype(np.uint8)).save(f"{index}.png")
    assert [(record["blank"], record["label"]) for record in predict(".")] == [(True, None)] * 5


def test_vertical_one_of_any_stroke_width(predict):
    for width in (1, 10, 20, 40):
        image = Image.new("L", (300, 300), 255)
        ImageDraw.Draw(image).line((150, 40, 150, 260), 0, width)
        image.save(f"{width}.png")
    assert [record["label"] for record in predict(".")] == [1] * 4


@pytest.mark.parametrize("margin", [0, 2])
def test_tightly_cropped_bold_digits_in_either_polarity(predict, margin):
    for digit in "0238":
        image = Image.new("L", (200, 200))
        ImageDraw.Draw(image).text((40, 20), digit, 255, ImageFont.load_default(120), stroke_width=4)
        image = ImageOps.expand(image.crop(image.getbbox()), margin)
        image.save(f"{digit}-light.png")
        ImageOps.invert(image).save(f"{digit}-dark.png")
    assert [record["label"] for record in predict(".")] == [0, 0, 2, 2, 3, 3, 8, 8]


def test_page_on_a_dark_surface(predict):
    for border, tilt in ((15, 0), (200, 0), (0, 12), (100, -8)):
        image = ImageOps.expand(draw_three(background="#e8e4d8"), border, "#432").rotate(tilt, fillcolor="#432")
        image.save(f"{border}.jpg")
    assert [record["label"] for record in predict(".")] == [3] * 4


def test_a_hard_shadow_across_the_digit(predict):
    for edge in (400, 450, 500):
        shade = np.where(np.arange(900) < edge, 0.5, 1)
        image = draw_three(mode="L", background=220, foreground=50)
        Image.fromarray(np.uint8(np.asarray(image) * shade)).save(f"{edge}.png")
    assert [record["label"] for record in predict(".")] == [3] * 3


def create_glyph_rows(text, rng):
    styles = dict(RARE_DIGIT_STYLES.values())
    return [[create_glyph(styles[digit], rng) for digit in row] for row in text.split()]


@pytest.mark.parametrize(("text", "tilt"), [("1457 9", 0), ("7 4 5 9", 0), ("54971", 25), ("54971", -25)])
def test_rows_columns_and_tilted_rows_are_read_in_order(predict, text, tilt):
    rng = np.random.default_rng(0)
    for kind in BACKGROUNDS:
        render_rows(create_glyph_rows(text, rng), kind, rng, tilt).save(f"{kind}.png", compress_level=0)
    records = predict(".")
    are_correct = [record["text"].replace(" ", "") == text.replace(" ", "\n") for record in records]
    assert sum(are_correct) >= 8
    assert sum(not (is_correct or r["unsure"]) for is_correct, r in zip(are_correct, records, strict=True)) <= 1
    assert all(record["label"] is None for record in records)


def test_page_of_sixty_digits_keeps_its_rows_spaces_and_boxes(cli, accurate_run, sample):
    model = mnist_bp.load(accurate_run)
    confident = sample.test[model.predict_proba(sample.test.inputs)[np.arange(2000), sample.test.labels] > 0.9999][:60]
    page, corners = Image.new("L", (3000, 2000), 230), []
    for index, pixels in enumerate(confident.inputs):
        row, column = divmod(index, 10)
        corners.append((200 + 190 * column + 400 * (column > 4), 200 + 270 * row))
        page.paste(40, corners[-1], Image.fromarray(pixels).resize((196, 196), Image.Resampling.BICUBIC))
    page.save("page.jpg")
    (record,) = cli.json("predict", "--run", accurate_run, "page.jpg")
    digits = "".join(map(str, confident.labels))
    assert record["text"] == "\n".join(f"{digits[n : n + 5]} {digits[n + 5 : n + 10]}" for n in range(0, 60, 10))
    boxes = np.array([digit["box"] for digit in record["digits"]])
    assert (boxes[:, :2] >= corners).all() and (boxes[:, 2:] <= np.add(corners, 196)).all()
    assert cli("predict", "--run", accurate_run, "page.jpg", "--show").stdout.count("page.jpg #") == 60
    assert "several digits" in cli.error("predict", "--run", accurate_run, "page.jpg", "--submission", "s.csv")


def test_touching_digits_and_a_decimal_point_are_unsure(predict):
    font = ImageFont.load_default(150)
    for name, offsets in {
        "apart": {"3": 40, "0": 150},
        "point": {"3": 40, ".": 125, "0": 170},
        "touching": {"3": 40, "0": 108},
    }.items():
        image = Image.new("L", (330, 240), 255)
        for character, x in offsets.items():
            ImageDraw.Draw(image).text((x, 20), character, 0, font)
        image.save(f"{name}.png")
    results = [(record["text"], record["unsure"]) for record in predict(".")]
    assert results == [("30", False), ("30", True), ("30", True)]


@pytest.mark.parametrize("kind", ["pen", "edge"])
def test_rare_digit_styles_are_recognized_even_in_a_tight_crop(predict, kind):
    rng, styles = np.random.default_rng(0), 3 * list(RARE_DIGIT_STYLES.values())
    for index, (_, strokes) in enumerate(styles):
        render_digit(create_glyph(strokes, rng), kind, rng).save(f"{index}.png", compress_level=0)
    assert sum(record["text"] == label for record, (label, _) in zip(predict("."), styles, strict=True)) >= 25


def test_non_digits_are_unsure_in_json_and_in_the_table(cli, predict, accurate_run):
    rng = np.random.default_rng(0)
    for name, strokes in NON_DIGITS.items():
        render_digit(create_glyph(strokes, rng), "pen", rng).save(f"{name}.png", compress_level=0)
    unsure_count = sum(record["unsure"] for record in predict("."))
    assert unsure_count >= 9 and cli("predict", "--run", accurate_run, ".").stdout.count("unsure") == unsure_count


@pytest.mark.parametrize("side", [20, 8])
def test_digits_are_normalized_to_the_layout_of_a_smaller_model(cli, sample, side):
    x = [
        np.asarray(Image.fromarray(pixels[4:24, 4:24]).resize((side, side), Image.Resampling.BOX))
        for pixels in sample.train.inputs
    ]
    mnist_bp.train((x, sample.train.labels), preset="fast").model.save("small.npz")
    rng = np.random.default_rng(0)
    for index, pixels in enumerate(sample.test.inputs[:20]):
        render_digit(extract_glyph(pixels), "pen", rng).save(f"{index}.png", compress_level=0)
    labels = [record["label"] for record in cli.json("predict", "--run", "small.npz", ".")]
    assert (labels == sample.test.labels[:20]).sum() >= 18
