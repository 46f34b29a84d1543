"""Real tables: categories, dates, missing cells, identifiers, and numbers as spreadsheets write them."""

import csv
import io
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mnist_bp
from mnist_bp.data import csv_reader
from mnist_bp.data.cells import parse_date, parse_number
from mnist_bp.data.dataset import ReadOptions
from mnist_bp.data.sources import load_dataset
from tests.support import create_passengers, read_metadata, save_table

RNG = np.random.default_rng(0)
FEATURES, CLASSES = RNG.normal(size=(120, 3)).round(2), RNG.integers(2, size=120)


def read_dataset(text, **options):
    Path("t.csv").write_text(text, "utf-8", newline="")
    return load_dataset("t.csv", None, ReadOptions(**options))


def read_raw_table(text):
    return csv_reader.read_csv("t.csv", io.BytesIO(text.encode()), None)


def test_features_equal_those_of_pandas():
    table = create_passengers()
    dataset = read_dataset(table.to_csv(index=False))
    days = (table.booked - pd.Timestamp("2000-01-01")).dt.days
    cycles = [f(2 * np.pi * days / length) for length in (7, 365.2425) for f in (np.sin, np.cos)]
    dummies = pd.get_dummies(table.sex), pd.get_dummies(table.port.fillna(""))
    expected = np.column_stack([dummies[0], table.age, table.fare, dummies[1], table.alone, days, *cycles])
    np.testing.assert_allclose(dataset.train.inputs, expected.astype(float), atol=1e-5)
    np.testing.assert_array_equal(dataset.train.labels, table.Survived)
    assert dataset.format_summary() == (
        "300 rows of 6 inputs, label in column 'Survived', not using columns ('PassengerId', 'name'), "
        "categories in columns ('sex', 'port'), dates in column 'booked', "
        f"{table.age.isna().sum()} rows with missing or rare values to impute, 2 classes"
    )


def write_excel_with_title(table):
    with pd.ExcelWriter("t.xlsx") as writer:
        table.to_excel(writer, index=False, startrow=2)
        writer.sheets["Sheet1"]["A1"] = "Passengers"
    return "t.xlsx"


def write_csv(table, **options):
    table.to_csv("t.csv", index=False, **options)
    return "t.csv"


FORMS = {
    "Excel": write_excel_with_title,
    "Parquet": lambda table: table.to_parquet("t.parquet") or "t.parquet",
    "European": lambda table: write_csv(table, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "American": lambda table: write_csv(table, date_format="%m/%d/%y", na_rep="?", quoting=csv.QUOTE_ALL),
    "R": lambda table: write_csv(table, sep="\t", na_rep="NA", date_format="%b %d, %Y"),
    "compact dates": lambda table: write_csv(table, date_format="%Y%m%d"),
    "thousands": lambda table: write_csv(table.assign(fare=table.fare.map("${:,.2f}".format))),
    "yes and no": lambda table: write_csv(table.assign(alone=np.where(table.alone, "Yes", "No"))),
    "a constant remark": lambda table: write_csv(table.assign(remark="checked")),
    "an empty column": lambda table: write_csv(table.assign(empty=None)),
    "totals": lambda table: write_csv(
        pd.concat([table.astype(object), pd.DataFrame({"PassengerId": ["Total"], "Survived": [120]})])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_arrays(form, monkeypatch):
    expected = read_dataset(create_passengers().to_csv(index=False)).train
    monkeypatch.setattr(csv_reader, "CELLS_PER_CHUNK", 400)
    dataset = load_dataset(path := FORMS[form](create_passengers()), None, ReadOptions())
    resumed = load_dataset(path, None, ReadOptions(schema=dataset.schema, is_training_data=True))
    for actual in (dataset.train, resumed.train):
        np.testing.assert_array_equal(actual.inputs, expected.inputs)
        np.testing.assert_array_equal(actual.labels, expected.labels)


def test_missing_cells_and_unseen_categories_take_the_training_mean(caplog):
    table = create_passengers()
    x, y = table[["age", "sex"]], table.Survived
    model = mnist_bp.train((x[:200], y[:200]), test=(x[200:].assign(age=90), y[200:]), epochs=2).model
    means = [[x.age[:200].mean(), *(x.sex[:200].value_counts(normalize=True).sort_index())]]
    for row in ([None, "other"], ["?", ""], [np.nan, None]):
        np.testing.assert_allclose(model.predict_proba([row]), model.predict_proba(means), atol=1e-6)
    assert "'other'" in caplog.text


def test_held_out_rows_do_not_affect_imputation():
    path = write_csv(create_passengers())
    (x, _), (x_test, y_test) = mnist_bp.load_data(path)
    result, table = mnist_bp.train(path, epochs=2), pd.read_csv(path)
    ages = table.age[np.isin(np.float32(table.fare), x[:, 3])]
    assert len(ages) == len(x) and ages.mean() != pytest.approx(table.age.mean(), abs=0.01)
    assert result.model.data_info.schema.fill_values[2] == pytest.approx(ages.mean())
    assert result.model.evaluate(x_test, y_test).error == result.test_error


@pytest.mark.parametrize("seed", range(20))
def test_rfc_4180_round_trip(seed, monkeypatch):
    rng, text = np.random.default_rng(seed), io.StringIO()
    monkeypatch.setattr(csv_reader, "CELLS_PER_CHUNK", 1)
    words = ["x" + "".join(rng.choice(list("ab,;|'\"# \n\t0"), 6)) + rng.choice(list('y",')) for _ in range(5)]
    rows = [[rng.choice(words), rng.normal(), rng.choice(words)] for _ in range(70)]
    csv.writer(text, quoting=seed % 3).writerows([["first", 'a "b", c', "last"], *rows])
    table = read_raw_table(text.getvalue())
    assert table.header == ["first", 'a "b", c', "last"]
    assert [table.get_column(n).tolist() for n in (0, 2)] == [[row[n] for row in rows] for n in (0, 2)]
    np.testing.assert_allclose(table.values[:, 1], [row[1] for row in rows], rtol=1e-6)


def test_numbers_round_trip_in_each_convention():
    for number in (np.random.default_rng(0).normal(size=300) * np.logspace(-2, 9, 300)).round(2).tolist():
        assert parse_number(f"{number:,}") == parse_number(f"{number:,}".replace(",", "\xa0") + " €") == number
        assert parse_number(f"{number:,}".translate({44: 46, 46: 44}), ",") == number
        assert parse_number(f"{100 * number:.0f}%") == pytest.approx(number)
    assert [parse_number(text) for text in ("1,23", "1,2345", "0,123", "1.2.3", "", "-", "e5", "1_0", "10²")] == [
        None
    ] * 9


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"1,234",1\n', 1234),
        ("a;b\n1,234;1\n", 1.234),
        ("a;b\n1,234;1.5\n", 1234),
        ("a;b\n1.234;1,5\n", 1234),
        ("a;b\n1.234;1\n2.345.678;1\n", 1234),
        ("a;b\n1.234;1\n", 1.234),
        ("a\tb\n1,234\t1\n0,5\t1\n", 1.234),
        ("a;b\n" + "".join(f"{n},234;1\n{n}87;1\n" for n in range(1, 9)), 1234),
    ],
)
def test_other_cells_decide_an_ambiguous_separator(text, expected):
    assert read_raw_table(text).values[0, 0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tlabel\n1,234\t1\n2,345\t0\n", "line 2, .* decimal or a thousands separator"),
        ("a,label\n01/02/2024,1\n03/04/2024,0\n", "line 2, .* day/month or month/day"),
        ("a,label\n" + "2024-01-02,1\n2024-01-03,0\n" * 3 + "2024-02-30,1\n", "line 8, .* not a date"),
        ("a,b,label\n", "no rows of data"),
    ],
)
def test_an_undecidable_cell_is_refused(text, message):
    with pytest.raises(mnist_bp.UserError, match=message):
        read_dataset(text)


def test_dates_round_trip_through_strftime():
    formats = {
        "%Y-%m-%dT%H:%M:%SZ": "ymd",
        "%Y/%m/%d %H:%M": "ymd",
        "%d/%m/%Y %H:%M": "dmy",
        "%m/%d/%y %I:%M %p": "mdy",
    }
    formats |= {"%d-%b-%Y %H:%M": "ymd", "%A, %B %d, %Y %H:%M": "ymd"}
    for minutes in np.random.default_rng(0).integers(-(10**7), 3 * 10**7, 200).tolist():
        for pattern, order in formats.items():
            text = (datetime(2000, 1, 1) + timedelta(minutes=minutes)).strftime(pattern)
            assert parse_date(text, order) == pytest.approx(minutes / 1440, abs=1e-6), text
    assert parse_date("2000-01-02T02:00+02:00", "ymd") == 1


def test_large_numbers_that_differ_little_are_learned():
    seconds = 1_700_000_000 + RNG.integers(100, size=400)
    path = save_table("t.csv", seconds, seconds % 100 > 50, header="time,label")
    result, (_, (x, y)) = mnist_bp.train(path, epochs=10), mnist_bp.load_data(path)
    assert result.model.evaluate(x, y).error == result.test_error < 0.05


@pytest.mark.parametrize(
    ("header", "expected_names"),
    [
        ("2019,2020,2021,label", ["2019", "2020", "2021"]),
        ("400,450.5,500,kind", ["400", "450.5", "500"]),
        ("2019,2020,2021,2022", ["2019", "2020", "2021"]),
        ("a,b,c,label,notes", ["a", "b", "c"]),
        ("a,b,c,label,", ["a", "b", "c"]),
        ("# a,b,c,label", ["a", "b", "c"]),
    ],
)
def test_unusual_headers(header, expected_names):
    dataset = load_dataset(save_table("t.csv", FEATURES, CLASSES, header=header), None, ReadOptions())
    assert dataset.schema.columns == expected_names
    np.testing.assert_array_equal(dataset.train.inputs, np.float32(FEATURES))
    np.testing.assert_array_equal(dataset.train.labels, CLASSES)


@pytest.mark.parametrize("header", ["", "x,y,play\n"])
def test_a_table_of_words_loses_no_row(header):
    rows = "sunny,hot,no\nrain,mild,yes\nsunny,mild,yes\nrain,hot,no\n"
    assert read_dataset(header + rows, label="last").train.labels.tolist() == ["no", "yes", "yes", "no"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["01", "1", "2"] * 40, ["01", "1", "2"]),
        (["AA", "Aa", "aa"] * 40, ["AA", "Aa", "aa"]),
        (["Apple", "apple", "pear"] * 40, ["Apple", "apple", "pear"]),
        (["cat", "dog"] * 59 + ["Cat", "dog."], ["cat", "dog"]),
        (["yes", "yes", "YES", "no", "no", "No"] * 20, ["no", "yes"]),
        (["1.0", "2", "+3"] * 40, [1, 2, 3]),
        (["True", "False"] * 60, ["False", "True"]),
    ],
)
def test_labels_are_kept_as_written_unless_a_spelling_is_accidental(labels, expected):
    path = save_table("t.csv", FEATURES, labels, header="a,b,c,label")
    assert mnist_bp.train(path, epochs=1).model.classes.tolist() == expected


@pytest.mark.parametrize(
    ("titles", "dtype"), [(["H1N1", "H3N2"], int), (["class_1", "class_2"], bool), ([10, 20], int)]
)
def test_one_hot_titles_are_the_labels(titles, dtype):
    labels = np.take(titles, CLASSES)
    table = pd.DataFrame(FEATURES).add_prefix("f").join(pd.get_dummies(labels, dtype=dtype))
    np.testing.assert_array_equal(read_dataset(table.to_csv(index=False), label="last").train.labels, labels)


@pytest.mark.parametrize("row_count", [100, 5000])
@pytest.mark.parametrize("decimals", [0, 2])
def test_a_continuous_target_is_refused(row_count, decimals):
    x = np.random.default_rng(0).normal(size=(row_count, 2))
    with pytest.raises(mnist_bp.UserError, match="regression"):
        mnist_bp.load_data((x, (2000 + 300 * x[:, 0]).round(decimals)))


@pytest.mark.parametrize(
    ("name", "values", "is_input"),
    [
        ("record_no", range(120), False),
        ("customerID", RNG.permutation(120) * 977, False),
        ("counter", RNG.permutation(120) + 500, False),
        ("code", [f"X{n}" for n in range(120)], False),
        ("store_id", np.arange(120) % 7, True),
        ("salary", RNG.permutation(120) * 977, True),
        ("paid", RNG.permutation(120) * 977, True),
    ],
)
def test_identifiers_are_excluded_and_named(name, values, is_input):
    path = save_table("t.csv", values, FEATURES, CLASSES, header=f"{name},a,b,c,label")
    dataset = load_dataset(path, None, ReadOptions())
    assert (name in dataset.schema.columns) == is_input != (f"not using column '{name}'" in dataset.notes)


def test_ignore_and_keep(cli):
    save_table("t.csv", range(120), FEATURES, FEATURES, CLASSES, header='id,a,"b, c",d,e,f,g,label')
    options = ["--data", "t.csv", "--epochs", 1, "--run", "run", "--ignore", "A", "--ignore", "b, c", "--ignore", "5,f"]
    assert "not using columns ('a', 'b, c', 'e', 'f')" in cli("train", *options, "--keep", "id").stderr
    assert read_metadata("run/model.npz")["columns"] == ["id", "d", "g"]
    assert cli.json("train", "--run", "run", "--epochs", 2)["resumed_from_step"] > 0
    assert "no column 'z'" in cli.error("train", "--data", "t.csv", "--ignore", "z", status=2)


@pytest.mark.parametrize("names", [[f"{kind}_{n}" for n in range(392) for kind in "ab"], [f"f{n}" for n in range(784)]])
def test_784_named_features_are_not_pixels(names):
    table = pd.DataFrame(RNG.uniform(0, 200, (120, 784)), columns=names)
    assert load_dataset((table, CLASSES), None, ReadOptions()).schema.shape == (784,)
    assert read_dataset(table.assign(label=CLASSES).to_csv(index=False)).schema.shape == (784,)


def test_a_data_frame_is_all_features():
    table = pd.DataFrame({"id": range(120), "class": FEATURES[:, 0], "": FEATURES[:, 1], "target": FEATURES[:, 2]})
    model = mnist_bp.train((table, CLASSES), epochs=1).model
    np.testing.assert_array_equal(load_dataset((table, CLASSES), None, ReadOptions()).train.inputs, np.float32(table))
    np.testing.assert_array_equal(model.predict_proba(table), model.predict_proba(table.to_numpy()))


@pytest.mark.parametrize("options", [{}, {"label": "Survived"}])
def test_an_excluded_column_of_an_unlabeled_test_file_is_not_its_label(options):
    table = create_passengers().assign(ticket=[f"T{n}" for n in range(300)], group=np.arange(300) % 2)
    table[:200].to_csv("train.csv", index=False)
    table[200:].drop(columns="Survived").to_csv("test.csv", index=False)
    result = mnist_bp.train(".", ignore="group", epochs=2, **options)
    assert "held-out" in result.model.evaluate().source.description
    np.testing.assert_array_equal(result.model.predict("test.csv"), result.model.predict(table[200:]))


def test_one_row_is_read_as_in_the_training_file():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"label": CLASSES, "weight": rng.uniform(0.1, 3, 120), "plan": rng.choice(["10%", "$5", "free"], 120)}
    )
    table["genre"] = rng.choice(["'90s pop", "rock 'n' roll", "Total", None], 120)
    options = {"index": False, "decimal": ",", "float_format": "%.3f"}
    table.to_csv("t.csv", **options)
    model = mnist_bp.train("t.csv", epochs=1).model
    expected = model.predict_proba("t.csv")
    for index in range(20):
        table.iloc[[index]].to_csv("row.csv", header=bool(index % 2), **options)
        np.testing.assert_allclose(model.predict_proba("row.csv"), expected[[index]], atol=1e-5)
        np.testing.assert_allclose(model.predict_proba(table.round(3).iloc[index, ::-1]), expected[[index]], atol=1e-5)


def test_labels_are_checked_against_a_shared_identifier_column():
    save_table("x.csv", FEATURES, range(120), header="a,b,c,customer")
    save_table("y.csv", range(120)[::-1], CLASSES, header="customer,bought")
    with pytest.raises(mnist_bp.UserError, match="differ in row order"):
        mnist_bp.load_data("x.csv")


def test_durations_are_seconds_and_long_identifiers_are_exact():
    table = pd.DataFrame(
        {"id": 10**17 + np.arange(120), "wait": pd.to_timedelta(FEATURES[:, 0], "m"), "label": CLASSES}
    )
    table.to_parquet("t.parquet")
    model = mnist_bp.train("t.parquet", epochs=1).model
    assert model.load_inputs("t.parquet").identifiers.get_column(0).tolist() == list(map(str, table.id))
    np.testing.assert_allclose(model.load_inputs(table).inputs[:, 0], 60 * FEATURES[:, 0], rtol=1e-6)
    save_table("new.csv", ["1E1", "1.10"], [1, 2], header="id,wait")
    assert model.load_inputs("new.csv").identifiers.get_column(0).tolist() == ["1E1", "1.10"]


def test_images_with_an_ignored_column_resume(sample):
    x, y = sample.test.inputs[:120].reshape(120, -1), sample.test.labels[:120]
    mnist_bp.train(save_table("t.csv", y, FEATURES[:, :2], x), ignore=(2, 3), preset="baseline", epochs=1, run="run")
    result = mnist_bp.train(run="run", epochs=2)
    assert result.model.data_info.schema.shape == (28, 28) and result.model.evaluate().error == result.test_error
