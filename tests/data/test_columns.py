"""Table values are preserved, unused columns are reported, and an ambiguous label column is an error."""

from pathlib import Path

import numpy as np
import pytest

import mnist_bp
from mnist_bp.data import csv_reader
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset
from tests.support import save_table

RNG = np.random.default_rng(0)
FEATURES, CLASSES = RNG.normal(0, 300, (120, 3)).round(2), RNG.integers(3, size=120)
CLASS_NAMES, RATINGS = np.array(["ash", "elm tree", "oak"])[CLASSES], RNG.integers(1, 6, (120, 4))


def read_dataset(path, **options):
    return load_dataset(path, None, ReadOptions(**options))


@pytest.mark.parametrize(
    ("columns", "header", "inputs", "labels"),
    [
        ((FEATURES, CLASS_NAMES), "", FEATURES, CLASS_NAMES),
        ((CLASS_NAMES, RATINGS), "", RATINGS, CLASS_NAMES),
        ((CLASSES, FEATURES), "", FEATURES, CLASSES),
        ((CLASSES * 9, RATINGS), "", RATINGS, CLASSES * 9),
        ((FEATURES, CLASSES - 1), "x,y,z,outcome", FEATURES, CLASSES - 1),
        ((RATINGS[:, :2], CLASSES * 9), "x,y,colour", RATINGS[:, :2], CLASSES * 9),
        ((RATINGS, FEATURES, CLASSES), "q1,q2,q3,q4,age,height,weight,Label", np.c_[RATINGS, FEATURES], CLASSES),
        ((FEATURES[:, 0], CLASS_NAMES, FEATURES[:, 1:]), "a,tree,b,c", FEATURES, CLASS_NAMES),
        ((range(900, 1020), FEATURES, CLASS_NAMES), "Id,a,b,c,Species", FEATURES, CLASS_NAMES),
        ((FEATURES, np.eye(3, dtype=int)[CLASSES]), "", FEATURES, CLASSES),
        ((np.eye(3, dtype=int)[CLASSES], FEATURES), "ash,elm tree,oak,a,b,c", FEATURES, CLASS_NAMES),
        (
            (np.eye(3, dtype=int)[CLASSES], FEATURES, CLASSES % 2),
            "r,g,b,a,b,c,class",
            np.c_[np.eye(3)[CLASSES], FEATURES],
            CLASSES % 2,
        ),
        ((FEATURES[:, 0], CLASSES), "0,1", FEATURES[:, :1], CLASSES),
        ((FEATURES, CLASSES), "120,3,ash,elm", FEATURES, CLASSES),
    ],
)
def test_label_column_is_detected_and_inputs_are_unchanged(columns, header, inputs, labels):
    table = read_dataset(save_table("t.csv", *columns, header=header)).train
    np.testing.assert_array_equal(table.inputs, np.float32(inputs))
    np.testing.assert_array_equal(table.labels, labels)


@pytest.mark.parametrize(
    "text",
    [
        '"","size","kind"\n"1",1.5,"a, b"\n"2",-2,"c"\n',
        '"size" "kind"\n"1" 1.5 "a, b"\n"2" -2 "c"\n',
        "Trees of 2024;;\r\n\r\nSIZE;KIND\r\n1,5;a, b\r\n;\r\n-2;c\r\n",
        "size, kind\n1.5, 'a, b'\n-2.0, c \n",
        "size\tkind\n15e-1\ta, b\n-2\tc",
    ],
)
def test_csv_dialects(text):
    Path("t.csv").write_text(text, newline="")
    table = read_dataset("t.csv").train
    assert (table.inputs.tolist(), table.labels.tolist()) == ([[1.5], [-2]], ["a, b", "c"])


def test_floats_and_strings_in_later_chunks_are_preserved(monkeypatch):
    monkeypatch.setattr(csv_reader, "CELLS_PER_CHUNK", 30)
    sizes, labels = ["1"] * 97 + ["0.5", "300", "-4"], ["7"] * 50 + ["8"] * 49 + ["A"]
    table = read_dataset(save_table("t.csv", sizes, labels, header="size,label")).train
    assert (table.inputs.ravel().tolist(), table.labels.tolist()) == (list(map(float, sizes)), labels)


def test_ambiguous_label_column_is_rejected_and_each_form_of_label_option_works():
    save_table("t.csv", CLASSES * 9, FEATURES, CLASSES % 2 * 7, header="shop,a,b,c,bought")
    with pytest.raises(mnist_bp.UserError, match=r"'bought' or column 'shop'.*--label"):
        read_dataset("t.csv")
    for label, expected in {
        "Bought": CLASSES % 2 * 7,
        "5": CLASSES % 2 * 7,
        "last": CLASSES % 2 * 7,
        "first": CLASSES * 9,
    }.items():
        np.testing.assert_array_equal(read_dataset("t.csv", label=label).train.labels, expected)
    save_table("t.csv", CLASSES * 9, FEATURES, np.eye(3)[CLASSES])
    np.testing.assert_array_equal(read_dataset("t.csv", label="6").train.labels, CLASSES)  # selects the one-hot block


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,old,0", r"line 3, column 2 \(age\): 'old' is not a number"),
        ("1,2,", "label 2 is missing"),
        ("1,2,NaN", "label 2 is missing"),
        ("1,1e99,0", r"line 3, column 2 \(age\): .* above 1e38"),
        ("1,2", "line 3: 2 values"),
        ('1,"2,0', "line 3: a quoted cell is not closed"),
    ],
)
def test_error_locates_an_invalid_cell(rows, message):
    Path("t.csv").write_text(f"size,age,label\n1,2,0\n{rows}\n3,4,1\n5,6,1\n7,8,0\n9,1,0\n")
    with pytest.raises(mnist_bp.UserError, match=message):
        read_dataset("t.csv")


def test_confidence_is_calibrated_with_few_validation_rows():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = rng.integers(3, size=1120)
        x = rng.normal(size=(len(y), 4)) + 1.8 * np.eye(3, 4)[y]
        evaluation = mnist_bp.train((x[:120], y[:120]), test=(x[120:], y[120:])).model.evaluate(x[120:], y[120:])
        assert abs(evaluation.confidence.mean() - evaluation.accuracy) < 0.15


def test_evaluate_and_predict_report_the_same_row_numbers(cli):
    save_table("t.csv", FEATURES, CLASSES, header="a,b,c,label")
    cli("train", "--data", "t.csv", "--epochs", 2)
    predictions, indices = cli.json("predict", "t.csv"), cli.json("evaluate", "--mistakes", 5)["mistakes"]
    report = cli("evaluate", "--mistakes", 5).stdout
    assert len(indices) == 5
    for index in indices:
        prediction = predictions[index]
        assert f"row {prediction['source'].split(':')[1]}: {CLASSES[index]} read as {prediction['label']} (" in report
    Path("seven.jpg").touch()
    assert "trained on a table" in cli.error("predict", "seven.jpg")


def test_train_prints_the_inferred_schema_and_every_command_accepts_a_table(cli):
    x = FEATURES + 2000 * np.eye(3)[CLASSES]
    save_table("t.csv", range(120), x, np.char.add("=", CLASS_NAMES), header="id,a,b,c,tree")
    summary = "t.csv: 120 rows of 3 inputs, label in column 'tree', not using column 'id', 3 classes\n"
    stderr = cli("train", "--data", "t.csv").stderr
    assert summary in stderr and "augmentation" not in stderr and "Gabor" not in stderr
    assert "Test error 0.00% (0 of 17 " in cli("evaluate", "--mistakes", 3).stdout
    assert cli.json("gradcheck", "--run", cli.json("status")[0]["run"])["passed"]
    cli("plot")

    save_table("new.csv", x[:, ::-1], header="C,B,A")  # columns are matched by name
    cli("predict", "new.csv", "--submission", "out.csv")
    assert Path("out.csv").read_text().splitlines()[1:] == [f"{n},'={name}" for n, name in enumerate(CLASS_NAMES, 1)]
    assert "no column 'c'" in cli.error("predict", save_table("new.csv", x, header="a,b,d"))


@pytest.mark.parametrize(
    ("training_header", "header", "order"),
    [
        ("a,b,c", "c,a,b", [2, 0, 1]),
        ("x,X,z", "X,z,x", [1, 2, 0]),
        ("a,a,b", "b,a,a", [2, 0, 1]),
        ("a,b,c", "0,1,2", [0, 1, 2]),
        ("0,1,2", "a,b,c", [0, 1, 2]),
        ("a,b,c", "", [0, 1, 2]),
        ("a,b,c", "age,height,weight", None),
        ("a,a,b", "c,d,e", None),
    ],
)
def test_columns_are_matched_by_position_only_if_unnamed(training_header, header, order):
    path = save_table("train.csv", FEATURES, CLASSES, header=f"{training_header},label")
    model = mnist_bp.train(path, epochs=1).model
    save_table("new.csv", FEATURES[:, order or slice(None)], header=header)
    if order:
        np.testing.assert_array_equal(model.predict_proba("new.csv"), model.predict_proba(FEATURES))
    else:
        with pytest.raises(mnist_bp.UserError, match="has no column 'a'"):
            model.predict("new.csv")


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_a_path_to_one_splits_file_selects_that_file(cli, suffix):
    splits = {"train": slice(70), "val": slice(70, 90), "test": slice(90, None)}
    for split, rows in splits.items():
        for name, values in (("x", FEATURES), ("y", CLASSES)):
            (np.save if suffix == "npy" else save_table)(f"{name}_{split}.{suffix}", values[rows])
    model = mnist_bp.train(f"x_train.{suffix}", run="runs/table", epochs=1).model
    for split, rows in splits.items():
        path, expected = f"x_{split}.{suffix}", model.predict(FEATURES[rows])
        assert [row["label"] for row in cli.json("predict", path)] == expected.tolist()
        if split != "train":
            result = mnist_bp.train((FEATURES, CLASSES), test=path, epochs=1)
            assert result.test_error == (result.model.predict(FEATURES[rows]) != CLASSES[rows]).mean()
            evaluation = cli.json("evaluate", "--data", path)
            assert (evaluation["samples"], evaluation["errors"]) == (len(expected), (expected != CLASSES[rows]).sum())
    # The path that the model was trained with still means its test split.
    assert cli.json("evaluate")["samples"] == cli.json("evaluate", "--data", f"x_train.{suffix}")["samples"] == 30


def test_accidental_spellings_are_merged_and_a_row_of_units_is_skipped(tmp_path):
    labels = ["Cat", "CAT", "Cat", "cat", "café", "cafe\u0301", "café", "a", "A"]
    rows = [f"{number}.5,{label}" for number, label in enumerate(labels)]
    (tmp_path / "t.csv").write_text(
        "\n".join(["length,width,class", "cm,cm,", *(f"1.5,{row}" for row in rows)]), "utf-8"
    )
    (x, y), _ = mnist_bp.load_data("t.csv", label="class")
    assert x.shape == (9, 2) and y.tolist() == [*["Cat"] * 4, *["café"] * 3, "a", "A"]


def test_labels_of_the_test_split_are_case_insensitive():
    baseline = mnist_bp.train((FEATURES, CLASS_NAMES), test=(FEATURES, CLASS_NAMES), epochs=2)
    uppercase = mnist_bp.train((FEATURES, CLASS_NAMES), test=(FEATURES, np.char.upper(CLASS_NAMES)), epochs=2)
    assert uppercase.test_error == baseline.test_error == (baseline.model.predict(FEATURES) != CLASS_NAMES).mean() < 0.6
    assert baseline.model.evaluate(FEATURES, np.char.title(CLASS_NAMES)).error == baseline.test_error
    letter_model = mnist_bp.train((FEATURES, np.array(["a", "b", "c"])[CLASSES]), epochs=1).model
    with pytest.raises(mnist_bp.UserError, match="label A is not among"):
        letter_model.evaluate(FEATURES, np.full(len(FEATURES), "A"))


def test_a_table_with_only_an_index_column_is_refused():
    with pytest.raises(mnist_bp.UserError, match="cannot infer which of its 1 columns"):
        mnist_bp.load_data(save_table("t.csv", np.arange(60), header="id"))
