"""Every supported format and file layout yields the same arrays. Invalid data raises a UserError."""

import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io
from PIL import Image

import mnist_bp
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset, load_inputs
from mnist_bp.errors import UserError
from tests.support import encode_idx, save_table


@pytest.fixture(scope="module")
def digits(sample):
    return sample.train.inputs[:30], sample.train.labels[:30].astype(np.uint8)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_idx(directory, images, labels, name="{split}-{kind}-idx{n}-ubyte", compress=bytes, splits=("train", "t10k")):
    for split in splits:
        for kind, values in (("images", images), ("labels", labels)):
            write_file(directory / name.format(split=split, kind=kind, n=values.ndim), compress(encode_idx(values)))


def read_dataset(path, **options):
    return load_dataset(path, None, ReadOptions(**options))


def assert_split_equal(split, images, labels):
    np.testing.assert_array_equal(split.inputs, images)
    np.testing.assert_array_equal(split.labels, labels)
    assert split.inputs.dtype == np.uint8


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "name",
    [
        "{split}-{kind}-idx{n}-ubyte",
        "{split}-{kind}-idx{n}-ubyte.gz",
        "{split}-{kind}.idx{n}-ubyte",
        "{split}-{kind}-idx{n}-ubyte/{split}-{kind}.idx{n}-ubyte",
        "MNIST/raw/{split}-{kind}-idx{n}-ubyte",
        "{split}-{kind}-IDX{n}-UBYTE.GZ",
    ],
)
def test_idx_layouts(tmp_path, digits, name, compress):
    write_idx(tmp_path, *digits, name, compress)
    assert_split_equal(read_dataset(tmp_path).train, *digits)
    assert_split_equal(read_dataset(tmp_path).test, *digits)


def test_emnist_is_transposed_and_a_filename_selects_one_of_several_datasets(tmp_path, digits):
    images, labels = digits
    for subset in ("letters", "digits"):
        name = f"emnist-{subset}-{{split}}-{{kind}}-idx{{n}}-ubyte"
        write_idx(tmp_path, images.transpose(0, 2, 1), labels + (subset == "letters"), name, splits=("train", "test"))
    with pytest.raises(UserError, match="more than one dataset"):
        read_dataset(tmp_path)
    assert_split_equal(read_dataset(tmp_path / "emnist-letters-train-images-idx3-ubyte").test, images, labels + 1)


def test_qmnist_labels(tmp_path, digits):
    images, labels = digits
    write_file(tmp_path / "qmnist-test-images-idx3-ubyte", encode_idx(images))
    label_rows = np.column_stack([labels, np.full((30, 7), 5)]).astype(">i4")
    write_file(tmp_path / "qmnist-test-labels-idx2-int", encode_idx(label_rows, 0x0C))
    assert_split_equal(read_dataset(tmp_path).test, images, labels)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x, y: (x, y),
        lambda x, y: (x / 255, np.eye(10)[y]),
        lambda x, y: ((x / 255).astype(np.float16), y[:, None]),
        lambda x, y: (x.reshape(30, -1).astype(np.float32), y.astype(str)),
        lambda x, y: (np.asfortranarray(x[..., None]), y.astype(float)),
        lambda x, y: (x[:, None].astype(np.int64), np.eye(10, dtype=bool)[y]),
    ],
)
def test_npz_variants(tmp_path, digits, convert):
    x, y = convert(*digits)
    np.savez_compressed(tmp_path / "d.npz", X_train=x, y_train=y, x_test=x, y_test=y)
    assert_split_equal(read_dataset(tmp_path / "d.npz").train, *digits)
    assert_split_equal(read_dataset(tmp_path).test, *digits)


def format_csv(
    digits, header=None, delimiter=",", is_label_last=False, index=False, format_pixel="{}".format, end="\n"
):
    rows = [[*map(format_pixel, image.ravel().tolist())] for image in digits[0]]
    rows = [[*row, label] if is_label_last else [label, *row] for row, label in zip(rows, digits[1], strict=True)]
    rows = [[number, *row] for number, row in enumerate(rows)] if index else rows
    return "".join(delimiter.join(map(str, row)) + end for row in ([header] if header else []) + rows)


PIXEL_NAMES = [f"pixel{n}" for n in range(784)]
CSV_VARIANTS = {
    "no header": format_csv,
    "label last": lambda d: format_csv(d, is_label_last=True),
    "kaggle": lambda d: format_csv(d, ["label", *PIXEL_NAMES]),
    "openml": lambda d: format_csv(
        d, [f'"{name}"' for name in [*PIXEL_NAMES, "Class"]], is_label_last=True, format_pixel='"{}"'.format
    ),
    "pandas": lambda d: format_csv(d, ["", *range(784), "label"], is_label_last=True, index=True),
    "pandas unnamed": lambda d: format_csv(d, range(785)),
    "pandas unnamed with index": lambda d: format_csv(d, ["", *range(785)], index=True),
    "pandas index only": lambda d: format_csv(d, index=True),
    "numpy": lambda d: format_csv(d, ["# label", *PIXEL_NAMES], " ", format_pixel="{:.18e}".format),
    "unit range": lambda d: format_csv(d, format_pixel=lambda value: f"{value / 255:.4f}"),
    "excel": lambda d: "\ufeffsep=;\r\n" + format_csv(d, ["LABEL", *PIXEL_NAMES], ";", end="\r\n") + ";" * 784,
    "decimal commas": lambda d: format_csv(
        d, delimiter=";", format_pixel=lambda value: f"{value / 255:.4f}".replace(".", ",")
    ),
    "title and empty rows": lambda d: "Digits, 2024,,,\n\n" + format_csv(d, ["label", *PIXEL_NAMES], ", ", end=",\n\n"),
    "columns sorted by name": lambda d: format_csv(
        (d[0].reshape(30, -1)[:, np.argsort(PIXEL_NAMES)], d[1]), ["label", *sorted(PIXEL_NAMES)]
    ),
    "a column of notes": lambda d: format_csv(d, ["label", *PIXEL_NAMES], end=",checked\n"),
    "an unusual label name": lambda d: format_csv(d, ["numeral", *PIXEL_NAMES]),
    "tabs": lambda d: format_csv(d, delimiter="\t"),
    "gzipped": lambda d: gzip.compress(format_csv(d).encode()),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants(tmp_path, digits, variant):
    assert_split_equal(read_dataset(write_file(tmp_path / "d.csv", CSV_VARIANTS[variant](digits))).train, *digits)


def test_csv_directory_is_paired_and_an_unlabeled_test_file_is_ignored(tmp_path, digits):
    write_file(tmp_path / "train.csv", format_csv(digits))
    assert read_dataset(write_file(tmp_path / "latest.csv", format_csv(digits)).parent).test is None
    assert_split_equal(read_dataset(write_file(tmp_path / "test.csv", format_csv(digits)).parent).test, *digits)
    np.savetxt(tmp_path / "test.csv", digits[0].reshape(30, -1), "%d", ",")
    assert read_dataset(tmp_path).test is None
    np.testing.assert_array_equal(load_inputs(tmp_path / "test.csv", None, ReadOptions()).inputs, digits[0])


def create_npz_with_shape(shape):
    content, member = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(member, {"descr": "|u1", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("x_train.npy", member.getvalue())
        archive.writestr("y_train.npy", member.getvalue())
    return content.getvalue()


IMAGES_FILENAME = "train-images-idx3-ubyte"
INVALID_FILES = [
    (IMAGES_FILENAME, lambda d: encode_idx(d[0])[:-5], "truncated"),
    (IMAGES_FILENAME, lambda d: gzip.compress(encode_idx(d[0]))[:-50], "truncated"),
    (IMAGES_FILENAME, lambda d: encode_idx(d[0]) + b"x", "more data"),
    (IMAGES_FILENAME, lambda d: encode_idx(d[0][:7]), "7 samples .* 30 labels"),
    (IMAGES_FILENAME, lambda d: encode_idx(d[1]), "swapped"),
    (IMAGES_FILENAME, lambda d: b"\n<!DOCTYPE html><html>", "HTML page"),
    (IMAGES_FILENAME, lambda d: b"\0\0\x08\x03" + b"\xff" * 12, "exceeds the limits"),
    (IMAGES_FILENAME, lambda d: b"", "empty"),
    ("d.npz", lambda d: create_npz_with_shape((10**12, 28, 28)), "exceeds the limits"),
    ("d.npz", lambda d: create_npz_with_shape((-1, 28, 28)), "not a valid"),
    ("d.npz", lambda d: create_npz_with_shape((5, 28, 28))[:-30], "corrupt"),
    ("d.csv", lambda d: format_csv(d)[:-100], "line 30: 736 values"),
    ("d.csv", lambda d: format_csv(d).replace("\n4,0", "\n4,text"), "line 3, column 2: 'text'"),
    ("d.csv", lambda d: format_csv(d).replace("\n4,0", "\n4,nan"), "line 3, column 2"),
    ("d.csv", lambda d: format_csv(d).replace("\n4,0", "\n4,"), "line 3, column 2: the value is missing"),
    ("d.csv", lambda d: format_csv(d).replace("\n4,0", "\n4.5,0"), "label 3 is 4.5"),
    ("d.csv", lambda d: format_csv(d)[2:], "line 1: 784 values"),
    ("d.csv", lambda d: "5,0,0\n" + format_csv(d), "line 1: 3 values"),
    ("d.csv", lambda d: format_csv((d[0], 0 * d[1])), "which of its 785 columns"),
    ("d.csv", lambda d: format_csv(d).encode("utf-16"), "UTF-8"),
    ("d.csv", lambda d: "0," * 2_000_000, "exceeds the limit"),
    ("d.csv", lambda d: "", "no rows"),
]


@pytest.mark.parametrize(("name", "content", "message"), INVALID_FILES)
def test_invalid_data_error_names_the_file_and_the_cause(tmp_path, digits, name, content, message):
    write_idx(tmp_path, *digits)
    with pytest.raises(UserError, match=message) as raised:
        read_dataset(write_file(tmp_path / name, content(digits)))
    assert name in str(raised.value)


@pytest.mark.parametrize("name", [IMAGES_FILENAME, "d.npz", "d.csv"])
def test_fuzzed_files_load_or_raise_user_error(tmp_path, name):
    rng = np.random.default_rng(0)
    small = rng.integers(256, size=(4, 3, 3), dtype=np.uint8) * np.tri(3, k=-1, dtype=np.uint8), np.uint8([1, 2, 3, 4])
    write_idx(tmp_path, *small)
    np.savez(tmp_path / "d.npz", x_train=small[0], y_train=small[1])
    write_file(tmp_path / "d.csv", format_csv(small))
    original, error_count = (tmp_path / name).read_bytes(), 0
    for _ in range(400):
        content = bytearray(original)
        start = rng.integers(len(content))
        content[start : start + rng.integers(4)] = rng.choice([*b'\0\xff\n,"-.9e(', rng.integers(256)], 2).tolist()
        try:
            loaded = read_dataset(write_file(tmp_path / name, bytes(content))).train
            assert loaded.inputs.ndim in (2, 3) and len(loaded.inputs) == len(loaded.labels)
        except UserError:
            error_count += 1
    assert error_count > 100


def write_class_directories(directory, x, y):
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGB" if number % 2 else "L").save(directory / f"{label}/{number}.png")


def write_zip(directory, write_members):
    write_members(directory / ".extracted")
    write_file(directory / ".extracted/__MACOSX/._test.csv", b"\0\5")
    with zipfile.ZipFile(directory / "archive.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (directory / ".extracted").rglob("*"):
            archive.write(path, f"top/{path.relative_to(directory / '.extracted')}")


def flatten_images(x):
    return x.reshape(len(x), -1)


CONTAINERS = {
    "class directories": write_class_directories,
    "class directories in splits": lambda d, x, y: [
        write_class_directories(d / "png" / split, x, y) for split in ("Training", "testing")
    ],
    "two arrays": lambda d, x, y: (np.save(d / "X.npy", flatten_images(x)), np.save(d / "y.npy", y)),
    "concatenated names": lambda d, x, y: (np.save(d / "xtrain.npy", x), np.save(d / "trainlabels.npy", y)),
    "one npz each": lambda d, x, y: (np.savez(d / "k49-train-imgs.npz", x), np.savez(d / "k49-train-labels.npz", y)),
    "MedMNIST": lambda d, x, y: np.savez(
        d / "d.npz", train_images=x, train_labels=y[:, None], val_images=x, val_labels=y
    ),
    "scikit-learn": lambda d, x, y: np.savez(
        d / "d.npz", data=flatten_images(x), images=x, target=y, target_names=range(10)
    ),
    "no names": lambda d, x, y: np.savez(d / "d.npz", x, y),
    "color": lambda d, x, y: np.savez(d / "d.npz", X=np.stack([x] * 3, axis=1), Y=y),
    "label in the array": lambda d, x, y: np.save(d / "digits.npy", np.column_stack([flatten_images(x), y])),
    "two tables": lambda d, x, y: (
        save_table(d / "csvTrainImages 13k.csv", flatten_images(x)),
        save_table(d / "csvTrainLabel 13k.csv", y),
    ),
    "one-hot table": lambda d, x, y: (
        save_table(d / "train_X.csv", flatten_images(x)),
        save_table(d / "train_label.csv", np.eye(10)[y]),
    ),
    "labels with a header": lambda d, x, y: (
        save_table(d / "features.csv", range(30), flatten_images(x), header=",".join(["id", *PIXEL_NAMES])),
        save_table(d / "labels.csv", range(30), y, header="id,label"),
    ),
    "pandas series": lambda d, x, y: (
        save_table(d / "x.csv", flatten_images(x), header=",".join(map(str, range(784)))),
        save_table(d / "y.csv", y, header="0"),
    ),
    "one-hot first": lambda d, x, y: save_table(d / "d.csv", np.eye(12, dtype=int)[y], flatten_images(x)),
    "one-hot last": lambda d, x, y: save_table(d / "semeion.data", flatten_images(x), np.eye(10, dtype=int)[y]),
    "EMNIST": lambda d, x, y: save_table(d / "emnist-digits-train.csv", y, flatten_images(x.swapaxes(1, 2))),
    "a name like EMNIST's": lambda d, x, y: np.savez(d / "not-emnist.npz", x=x, y=y),
    "MATLAB": lambda d, x, y: scipy.io.savemat(d / "d.mat", {"X": flatten_images(x), "y": y[:, None]}),
    "MATLAB, samples last": lambda d, x, y: scipy.io.savemat(d / "d.mat", {"data": np.moveaxis(x, 0, 2), "label": y}),
    "Parquet": lambda d, x, y: (
        pd.DataFrame(flatten_images(x), columns=PIXEL_NAMES).assign(label=y).to_parquet(d / "d.parquet")
    ),
    "a hidden copy": lambda d, x, y: [
        save_table(d / name, y, flatten_images(x)) for name in ("train.csv", ".ipynb_checkpoints/train-1.csv")
    ],
    "IDX": lambda d, x, y: write_idx(d, x, y, compress=gzip.compress),
}


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(tmp_path, digits, container, is_zipped):
    order = np.argsort(digits[1], kind="stable")

    def write_container(directory):
        directory.mkdir(exist_ok=True)
        CONTAINERS[container](directory, digits[0][order], digits[1][order])

    write_zip(tmp_path, write_container) if is_zipped else write_container(tmp_path)
    assert_split_equal(
        read_dataset(tmp_path / "archive.zip" if is_zipped else tmp_path).train, digits[0][order], digits[1][order]
    )


def test_labels_file_selects_its_inputs_file(tmp_path, digits):
    CONTAINERS["two arrays"](tmp_path, *digits)
    assert_split_equal(read_dataset(tmp_path / "y.npy").train, *digits)


@pytest.mark.parametrize(("corrupt_count", "message"), [(2, None), (3, "3 of 200 images"), (200, "Cannot read")])
def test_up_to_one_percent_of_images_may_be_unreadable(tmp_path, sample, caplog, corrupt_count, message):
    images, labels = sample.test.inputs[:200], sample.test.labels[:200]
    write_class_directories(tmp_path, images, labels)
    paths = sorted(tmp_path.glob("*/*.png"))
    for path in paths[:corrupt_count]:
        path.write_bytes(path.read_bytes()[:60])
    if message:
        with pytest.raises(UserError, match=message):
            read_dataset(tmp_path)
    else:
        split = read_dataset(tmp_path).train
        assert [str(path) in caplog.text for path in paths] == [True] * 2 + [False] * 198
        for path in paths[:2]:
            path.unlink()
        expected = read_dataset(tmp_path).train
        assert_split_equal(split, expected.inputs, expected.labels)


def test_directory_names_are_labels_and_images_are_resized(tmp_path, digits):
    write_class_directories(tmp_path, digits[0], np.where(digits[1] % 2, "odd", "even"))
    Image.fromarray(digits[0][1]).resize((56, 56), Image.Resampling.NEAREST).save(tmp_path / "even/1.png")
    dataset = read_dataset(tmp_path)
    assert dataset.format_summary() == "30 28x28 images, 0-255, 1 image resized to 28x28, 2 classes"
    assert dataset.train.labels[0] == "even" and (dataset.train.inputs[0] == digits[0][1]).all()


def test_labels_in_a_different_row_order_are_rejected(tmp_path):
    save_table("x.csv", [1, 2, 3], [0.5, 0.1, 0.2], header="id,size")
    save_table("y.csv", [3, 1, 2], [0, 1, 1], header="id,label")
    with pytest.raises(UserError, match="Sort both"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.mat", b"MATLAB 5.0 MAT-file", "not a valid MATLAB file"),
        ("d.mat", b"MATLAB 7.3 MAT-file", "HDF5.*\n.*h5py"),
        ("renamed.csv", b"\x89HDF\r\n", "HDF5"),
        ("d.parquet", b"PAR1", "not a valid Parquet file"),
        ("d.xlsx", b"PK\3\4", "not a valid Excel file"),
        ("d.xls", b"\xd0\xcf\x11\xe0", "Excel 97.*\n.*read_excel"),
        ("d.arff", b"%" * 400 + b"\n% \n" * 40, "ARFF"),
        ("d.txt", b"% a note\n@RELATION iris", "ARFF"),
        ("usps", b"7 1:-1 2:0.5", "LIBSVM"),
        ("d.pkl", b"cos\nmkdir\n(S'loaded'\ntR.", "pickle"),
        ("mnist.pkl.gz", gzip.compress(b"\x80\x02]"), "--data mnist"),
        ("d.npz", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=range(12),
)
def test_unsupported_format_is_identified_as_a_file_or_in_a_directory(tmp_path, name, content, message):
    write_file(tmp_path / name, content)
    for path in [tmp_path / name, *[tmp_path] * ("." in name)]:
        with pytest.raises(UserError, match=message):
            read_dataset(path)
    assert not (tmp_path / "loaded").exists()


def test_suggested_code_for_an_unsupported_format_runs(tmp_path, monkeypatch):
    write_file(
        tmp_path / "d.arff",
        "@relation r\n@attribute a real\n@attribute b real\n@attribute c {no,yes}\n@data\n1,2,no\n3,4,yes\n",
    )
    trained = []
    monkeypatch.setattr(
        mnist_bp, "train", lambda data: trained.append(read_dataset(data).format_summary()), raising=False
    )
    with pytest.raises(UserError) as raised:
        read_dataset("d.arff")
    exec("\n".join(line.strip() for line in str(raised.value).splitlines()[1:]))
    assert trained == ["2 rows of 2 inputs, 2 classes"]
