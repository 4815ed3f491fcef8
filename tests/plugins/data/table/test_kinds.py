"""Columns whose kind is easily mistaken."""

import numpy as np
import pyarrow as pa
import pytest

from runner.errors import InputError
from runner.plugins.data.table import CellFormat, Options, encode, fit
from runner.plugins.data.table.columns import Cells
from runner.plugins.data.table.numbers import parse_numbers

ROWS = range(200)
NINE_DIGITS = np.random.RandomState(0).randint(10**8, 10**9, len(ROWS)).tolist()


def fitted(values, name="x", **options):
    """The column's spec, and the notes on it."""
    cells = Cells(pa.table({name: list(map(str, values)), "z": [0.5] * 200, "y": ["a", "b"] * 100}), CellFormat())
    return fit(cells, "y", Options(**options))["columns"][0], "".join(cells.notes)


@pytest.mark.parametrize("form", ["AB {}", "C{}", "{}A", "{}-4455", "x-{}", "STON/O2. {}"])
@pytest.mark.parametrize(("distinct", "kind"), [(200, "identifier"), (10, "category")])
def test_codes_that_are_mostly_digits_are_no_numbers(form, distinct, kind):
    codes = [(form if row % 10 == 0 else "{}").format(100 + row % distinct) for row in ROWS]
    assert fitted(codes)[0]["kind"] == kind


@pytest.mark.parametrize("strays", [["1O7"], ["about 7", "about 9", "12 kg"], [">100"] * 9])
def test_stray_cells_among_whole_numbers_are_still_refused(strays):
    with pytest.raises(InputError, match="Row 1 of the column 'x'"):
        fitted([*strays, *ROWS[len(strays) :]])


def test_amounts_have_the_bits_of_the_numbers_written_out():
    cells = ["$56.7M", "$410K", "€1.1bn", "-£2.3m", "($4.5k)", "8.2 million", "1.2B", "16.1M USD", "$0"]
    expected = [56_700_000, 410_000, 1_100_000_000, -2_300_000, -4500, 8_200_000, 1_200_000_000, 16_100_000, 0]
    assert parse_numbers(cells, ".", amounts=True).tolist() == expected
    assert parse_numbers(["1,5M €"], ",", amounts=True).tolist() == [1_500_000]
    assert np.isnan(parse_numbers(["5m", "2t", "85123B", "$M", "$1.2.3M"], ".", amounts=True)).all()


@pytest.mark.parametrize("sign", ["$", ""])
def test_amounts_are_numbers_as_a_column_and_as_a_target(sign):
    short = [f"{sign}{row}.5M" if row % 2 else f"{sign}{row}K" for row in ROWS]
    full = [row * 10**6 + 500_000.0 if row % 2 else row * 1000.0 for row in ROWS]
    ours, theirs = (encode(table, fit(table, "y")) for table in (pa.table({"x": x, "y": x}) for x in (short, full)))
    assert np.array_equal(ours.inputs, theirs.inputs) and np.array_equal(ours.targets, theirs.targets)


def test_a_few_names_that_end_like_amounts_stay_names():
    assert fitted(["4K", "8K"] * 100)[0]["categories"] == ["4K", "8K"]
    assert fit(pa.table({"x": ROWS, "y": ["4K", "8K"] * 100}), "y")["target"]["classes"] == ["4K", "8K"]


@pytest.mark.parametrize("form", ["{}.5 kg", "{}km/h", "R$ {}", "${}Mio"])
def test_numbers_with_another_unit_are_named(form):
    assert f"x: {form.format(0)!r} is not read as a number" in fitted([form.format(row % 50) for row in ROWS])[1]


@pytest.mark.parametrize("name", ["Order", "Row", "No.", "S.No", "#", "RowNumber", "invoice_no", "PID", "userid"])
def test_distinct_whole_numbers_under_such_a_name_are_identifiers(name):
    assert fitted(range(1, 201), name)[0]["kind"] == "identifier"
    assert fitted([row % 50 for row in ROWS], name)[0]["kind"] == "number"
    assert fitted(range(1, 201), name, numeric=[name])[0]["kind"] == "number"


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("parcel", [f"0{number}" for number in NINE_DIGITS], "identifier"),
        ("revenue", NINE_DIGITS, "number"),
        ("seen", [1_700_000_000 + 97 * row for row in ROWS], "number"),
        ("AMOUNT_PAID", [row**2 for row in ROWS], "number"),
        ("days_since_order", [row**2 for row in ROWS], "number"),
    ],
)
def test_long_numbers_of_one_length_are_identifiers_unless_they_measure(name, values, kind):
    assert fitted(values, name)[0]["kind"] == kind


def test_a_row_number_under_any_other_name_is_told():
    assert "x: it counts the rows" in fitted(ROWS)[1]


@pytest.mark.parametrize(
    ("usual", "rare", "listed"),
    [
        ("AA", ["Aa", "aa"], []),
        ("CO", ["Co"], []),
        ("MHz", ["mHz"], []),
        ("AABB", ["AaBb", "aabb"], []),
        ("Polish", ["polish"], ["x", "y"]),
    ],
)
def test_rare_spellings_that_may_mean_something_stay_apart(usual, rare, listed):
    cells = [usual] * 100 + rare * 5
    encoding = fit(pa.table({"x": cells, "y": cells}), "y", Options(categorical=listed))
    assert encoding["columns"][0]["categories"] == encoding["target"]["classes"] == sorted([usual, *rare])


def test_each_slip_is_told_with_the_way_to_keep_it():
    spec, notes = fitted(["Yes", "No"] * 98 + ["yes", "yes", "yes", "NO"])
    assert spec["categories"] == ["No", "Yes"]
    assert "'yes' is read as 'Yes'" in notes and "'NO' is read as 'No', in 4 rows" in notes
    assert "data.categorical" in notes


def test_a_house_number_is_not_taken_for_billions():
    houses = ["221B", *(row % 90 for row in ROWS[1:])]
    with pytest.raises(InputError, match="Row 1 of the column 'x' holds '221B'"):
        fitted(houses)
    assert "'221B' is read as 221,000,000,000" in fitted(houses, numeric=["x"])[1]


def test_the_cells_that_turn_numbers_into_codes_are_named():
    counts = ["10-20", "5-10", *(row % 90 for row in ROWS[2:])]
    cells = Cells(pa.table({name: list(map(str, counts)) for name in "xy"}), CellFormat())
    fit(cells, "y")
    assert all(f"{name}: cells such as '10-20'" in "".join(cells.notes) for name in "xy")


def test_long_numbers_that_may_be_either_are_refused_until_listed():
    with pytest.raises(InputError, match=r"(?s)'views'.*data\.numeric.*data\.ignore"):
        fitted(NINE_DIGITS, "views")
    assert fitted(NINE_DIGITS, "views", numeric=["views"])[0]["mean"] == pytest.approx(np.mean(NINE_DIGITS))


def test_short_titles_are_text_and_numbered_names_are_not():
    words = [a + b + "x" for a in "abcdefghij" for b in "klmnopqrst"]
    assert fitted([f"{mood} {word}" for word in words for mood in ("Happy", "Sad")])[0]["kind"] == "text"
    assert fitted([f"Order {row}" for row in ROWS])[0]["kind"] == "identifier"


def test_a_target_that_numbers_many_classes_needs_a_task():
    table = pa.table({"x": ROWS, "y": [row % 77 for row in ROWS], "age": [18 + row % 60 for row in ROWS]})
    with pytest.raises(InputError, match=r"(?s)data\.target=y .* 0 to 76.*task=classification"):
        fit(table, "y")
    assert len(fit(table, "y", Options(chosen_task="classification"))["target"]["classes"]) == 77
    assert fit(table, "y", Options(chosen_task="regression"))["task"] == fit(table, "age")["task"] == "regression"


def test_a_target_of_several_labels_is_no_decimal_number():
    labels = [f"{row % 9},{row % 7 + 1}" if row % 3 else str(row % 9) for row in ROWS]
    table = pa.table({"x": ROWS, "y": labels})
    for task in (None, "classification"):
        with pytest.raises(InputError, match=r"(?s)'1,2'.*several labels.*data\.decimal=comma"):
            fit(table, "y", Options(chosen_task=task))
    mean = pytest.approx(np.mean([float(label.replace(",", ".")) for label in labels]))
    assert fit(table, "y", cell_format=CellFormat(decimal="comma"))["target"]["mean"] == mean
    assert fit(table.append_column("z", pa.array(["0,25", "1,5"] * 100)), "y")["target"]["mean"] == mean
