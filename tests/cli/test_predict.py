import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnist_bp
from tests.ocr.drawing import draw_three
from tests.support import TINY_OPTIONS, Command, create_passengers, posix_only


@pytest.fixture
def predict(cli, accurate_run):
    return lambda *arguments: cli.json("predict", "--run", accurate_run, *arguments)


def test_rotation_transparency_bit_depth_and_color(predict):
    exif = Image.Exif()
    exif[0x0112] = 6
    draw_three().rotate(90, expand=True).save("rotated.jpg", exif=exif)
    draw_three(background=(0, 0, 0, 0), mode="RGBA").save("black on transparent.png")
    draw_three(background=(255, 255, 255, 0), foreground="white", mode="RGBA").save("white on transparent.png")
    draw_three(foreground="yellow").save("yellow.gif")
    draw_three((4000, 3000)).save("small in a corner.jpg")
    Image.fromarray(np.asarray(draw_three(mode="L"), np.uint16) * 200 + 5000).save("16-bit.png")
    assert [record["label"] for record in predict(".")] == [3] * 6


@posix_only
def test_unreadable_file_is_reported_and_the_others_are_predicted(cli, accurate_run):
    draw_three().save("\x1b[2J.png")
    Path("truncated.png").write_bytes(Path("\x1b[2J.png").read_bytes()[:500])
    command = ("predict", "--run", accurate_run, "truncated.png", "\x1b[2J.png", "missing.png", "--show")
    output = cli(*command, status=1)
    assert "truncated.png" in output.stderr and "missing.png" in output.stderr
    assert "@" in output.stdout and output.stdout.splitlines()[-1].split()[:2] == [r"\x1b[2J.png", "3"]
    assert [record["label"] for record in json.loads(cli(*command, "--json", status=1).stdout)] == [3]


def test_a_kaggle_submission(cli, accurate_run, sample):
    header = ",".join(f"pixel{n}" for n in range(784))
    np.savetxt("test.csv", sample.test.inputs[:3].reshape(3, -1), "%d", ",", header=header, comments="")
    cli("predict", "--run", accurate_run, "test.csv", "--submission", "out.csv")
    assert Path("out.csv").read_text() == "ImageId,Label\n1,7\n2,2\n3,1\n"
    assert "overwritten" in cli.error(
        "predict", "--run", accurate_run, "test.csv", "--submission", "./test.csv", status=2
    )


def test_non_digit_model_skips_digit_normalization(cli):
    """These classes differ only in brightness, which digit normalization would remove."""
    labels = np.arange(200) % 2
    images = (np.random.default_rng(0).integers(60, size=(200, 28, 28)) + 150 * labels[:, None, None]).astype(np.uint8)
    np.savez("d.npz", x_train=images, y_train=labels)
    cli("train", *TINY_OPTIONS, "--data", "d.npz", "--batch-size", 10)
    for label in (0, 1):
        Image.fromarray(images[label]).resize((56, 56)).save(f"{label}.png")
    assert [record["label"] for record in cli.json("predict", "0.png", "1.png")] == [0, 1]


def test_heic_multipage_tiff_and_malformed_exif(predict):
    pillow_heif = pytest.importorskip("pillow_heif")  # it can write the format, which pi-heif cannot
    pillow_heif.from_pillow(draw_three()).save("a.heic")
    draw_three().save("b.tif", save_all=True, append_images=[Image.new("L", (50, 50)), draw_three(mode="L")])
    # Orientation 6, and a resolution tag of type ASCII instead of RATIONAL.
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\x1a\x01\x02\0\x03\0\0\0ab\0\0\0\0\0\0"
    draw_three().rotate(90, expand=True).save("c.jpg", exif=exif)
    records = [(record["source"], record["label"]) for record in predict("a.heic", "b.tif", "c.jpg")]
    assert records == [("a.heic", 3), ("b.tif:1", 3), ("b.tif:2", None), ("b.tif:3", 3), ("c.jpg", 3)]


def test_only_images_are_opened_and_no_external_program_is_started(cli, predict, accurate_run):
    Path(".ipynb_checkpoints").mkdir()
    for name in ("3.png", ".ipynb_checkpoints/3-checkpoint.png"):
        draw_three().save(name)
    Path("model.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    assert len(predict(".")) == 1
    draw_three().save("postscript.png", "EPS")
    patched = Command(
        cli.directory, "import os; from PIL import EpsImagePlugin as eps; eps.Ghostscript = lambda *_: os._exit(9)"
    )
    assert "not an image" in patched.error("predict", "--run", accurate_run, "postscript.png")


@pytest.mark.parametrize(
    "identifiers", [range(2**53 + 1, 2**53 + 301), [f"{n:04}" for n in range(300)], range(20_000_001, 20_000_301)]
)
def test_outputs_carry_the_identifier_column(cli, identifiers):
    table = create_passengers().assign(PassengerId=identifiers)
    table[:200].to_csv("train.csv", index=False)
    table[200:].assign(Survived=None).to_csv("new.csv", index=False)
    model = mnist_bp.train("train.csv", run="runs/a", epochs=1).model
    expected = [[str(n), str(label)] for n, label in zip(identifiers[200:], model.predict("new.csv"), strict=True)]
    for _ in range(2):
        cli("predict", "new.csv", "--output", "out.csv", "--submission", "submission.csv")
    assert read_rows("submission.csv") == [["PassengerId", "Survived"], *expected]
    assert [row[:2] for row in read_rows("out.csv")] == [["PassengerId", "label"], *expected]
    confidence = [float(row[3]) for row in read_rows("out.csv")[1:]]
    assert confidence == pytest.approx(model.predict_proba("new.csv").max(axis=1), abs=1e-6)
    assert [[str(row["id"]), row["name"]] for row in cli.json("predict", "new.csv")] == expected
    assert [line.split()[1:3] for line in cli("predict", "new.csv").stdout.splitlines()[1:]] == expected

    Path("sample.csv").write_text("PassengerId,Survived\n1,0\n")
    Path("submission.csv").write_text(Path("submission.csv").read_text() + "1,0\n")
    for flag, path in (("--submission", "sample.csv"), ("--submission", "submission.csv"), ("--output", "sample.csv")):
        assert "overwritten" in cli.error("predict", "new.csv", flag, path, status=2)


def read_rows(path):
    return list(csv.reader(Path(path).read_text().splitlines()))


def test_rows_in_several_chunks_give_the_records_that_images_do(cli, accurate_run, sample):
    x = sample.test.inputs[:8].copy()
    x[5] = 0
    np.save("rows.npy", x)
    for index, image in enumerate(x):
        Image.fromarray(image).save(f"{index}.png")
    images = [f"{index}.png" for index in range(8)]
    chunked = Command(cli.directory, "import mnist_bp.inference as inference; inference.ROWS_PER_CHUNK = 3")
    records = chunked.json("predict", "--run", accurate_run, "rows.npy", *images)
    assert [record["source"] for record in records] == [*(f"rows.npy:{n}" for n in range(1, 9)), *images]
    for row, image in zip(records[:8], records[8:], strict=True):
        assert list(row) == list(image) and [list(d) for d in row["digits"]] == [list(d) for d in image["digits"]]
        for key in row.keys() - {"source", "digits"}:
            assert row[key] == pytest.approx(image[key], abs=1e-5)
    lines = [
        line.split()[1:] for line in chunked("predict", "--run", accurate_run, "rows.npy", *images).stdout.splitlines()
    ]
    assert lines[1:9] == lines[9:] and lines[6] == ["blank"]
    chunked("predict", "--run", accurate_run, "rows.npy", *images, "--output", "out.csv")
    cells = [(row[1], row[2], row[4], row[6]) for row in read_rows("out.csv")]
    assert cells[1:9] == cells[9:] and cells[1][0] == "7"
