"""However a table is saved, it gives the same arrays, or a message that names the remedy."""

import gzip
import io
import json
import re
from datetime import date
from zipfile import ZipFile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from runner.errors import InputError
from runner.plugins.data.shards.dataset import shards
from runner.plugins.data.table import CellFormat, Dialect, read_table
from runner.plugins.data.table.preparing import TableReader
from tests.support.stand_ins.web import serving

NAMES = ["größe", "town", "day", "label"]
ROWS = [[1000.25 + 7 * n, ["Köln", "Oslo", "Bern"][n % 3], f"2024-02-{n + 1:02}", "ab"[n % 2]] for n in range(24)]


def text(separator=",", cell=str, header=True):
    return "".join(separator.join(map(cell, row)) + "\n" for row in [NAMES] * header + ROWS)


def german(cell):
    if isinstance(cell, float):
        return f"{cell:,}".translate(str.maketrans(",.", ".,"))
    return ".".join(reversed(cell.split("-")))


def read(folder, content, target=-1, name="rows.csv", **settings):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TableReader(target, **settings).for_training(str(folder / name), {}, {}, 0)


def parquet():
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist([dict(zip(NAMES, row, strict=True)) for row in ROWS]), sink)
    return sink.getvalue().to_pybytes()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()  # Its first sheet stays empty.
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def under_the_header(*lines):
    return text().replace("\n", "\n".join(["", *lines, ""]), 1)


TYPED = [NAMES, *([size, town, date.fromisoformat(day), label] for size, town, day, label in ROWS)]
SAVED = {
    "tabs": text("\t"),
    "spaces": text("  "),
    "comma and space": text(", "),
    "quoted": text(", ", lambda cell: f'"{cell}"'),
    "german": text(";", german).encode("cp1252"),
    "byte-order mark": text().encode("utf-8-sig"),
    "utf-16": text("\t").encode("utf-16"),
    "crlf": text().replace("\n", "\r\n"),
    "titles": "Survey of towns\n\nMade,2024\n" + text(),
    "padded titles": "Survey,,,\n,,,\n" + text() + ",,,\n",
    "blank lines": text().replace("\n", "\n \n\n"),
    "trailing commas": text().replace("\n", ",\n"),
    "no header": text(header=False),
    "json lines": "".join(json.dumps(dict(zip(NAMES, row, strict=True))) + "\n" for row in ROWS),
    "json array": json.dumps([dict(zip(NAMES, row, strict=True)) for row in ROWS], indent=1),
    "code fence": f"```csv\n{text()}```\n",
    "xlsx": workbook(towns=TYPED),
    "xlsx with a title and a margin": workbook(towns=[["Survey"], [], *([None, *row] for row in TYPED)], notes=[["x"]]),
    "units": under_the_header("m²,,-,"),
    "survey": under_the_header('How large?,"Where, roughly?",When?,Which?', ",".join(['"{""ImportId"":""Q""}"'] * 4)),
    "parquet": parquet(),
    "gzip": gzip.compress(text().encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_saved_form_gives_the_clean_arrays(tmp_path, how):
    clean = read(tmp_path, text()).splits["train"]
    found = read(tmp_path, SAVED[how], name="rows.csv.gz" if how == "gzip" else "rows.csv").splits["train"]
    assert found.targets.tolist() == [0, 1] * 12
    assert np.array_equal(found.inputs, clean.inputs)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("x;y\n1.234;a\n2.500;b\n", "'1.234'.*\n.*data.decimal"),
        ('x,y\n"1,234",a\n"2,500",b\n', "data.decimal"),
        ("x,y\n01/02/2024,a\n03/02/2024,b\n", "'01/02/2024'.*\n.*data.date_order"),
        (text().replace("1007.25", "1o07"), "Row 2 of the column 'größe' holds '1o07'"),
        (text().replace("1007.25", "inf"), "holds 'inf'"),
        (text().replace("1007.25,", ""), "Line 3 has 3 cells"),
        (text().replace("02,b", '02,"b'), "line 3 has a quotation mark"),
        (text().replace("02,b", "02,"), "data.missing_target=drop"),
        (text() + "Total,,,\n", "sum"),
        (text() + text(), "Row 25 repeats the header"),
        (text().replace("town", "day"), "Two columns are named 'day'"),
        ("x,y\n$1,a\n€2,b\n", "mixes"),
        ("red,cat\nblue,dog\ngreen,hen\n", "data.header"),
        ("x,y\n", "data.header|no rows"),
        ("", "empty"),
        (b"PK\x03\x04", "workbook"),
        ("<!DOCTYPE html>\n<p>a,b", "web page"),
        ("// exported today\n" + SAVED["json lines"], "line 1 has a comment"),
        (SAVED["json lines"].replace("\n", "\n# checked\n", 1), "line 2 has a comment"),
        (SAVED["json lines"].replace("}", "},"), "line 1 .*\nDelete the comma"),
        (SAVED["json array"].replace("\n]", ",\n]"), "line 14[56] is not valid JSON.*\n.*Delete the comma"),
        ('[{"x": 1, "y": 2}, 3]', "Item 2"),
        ('{"x": [1], "y": 1}\n{"x": [2], "y": 0}\n', "data.ignore"),
        (("1," * 10_001 + "1\n") * 2, "limit is 10000"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_doubt_is_refused_with_its_remedy(tmp_path, content, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, content)


@pytest.mark.parametrize(("decimal", "mean"), [("point", 1.75), ("comma", 1750)])
def test_a_setting_settles_the_decimal_mark(tmp_path, decimal, mean):
    found = read(tmp_path, "x;y\n1.000;a\n2.500;b\n", cell_format=CellFormat(decimal=decimal))
    assert found.encoding["columns"][0]["mean"] == mean


def test_commas_between_cells_leave_the_point_as_the_decimal_mark(tmp_path):
    found = read(tmp_path, "x,y\n1.250,a\n2.500,b\n")
    assert found.encoding["columns"][0]["mean"] == 1.875
    assert "'1.250' is read with '.' as the decimal mark" in "".join(found.notes)


def test_new_rows_without_a_header_or_a_target_have_the_training_files_columns(tmp_path):
    trained = read(tmp_path, "a,1,7\nb,2,9\na,4,8\n", target=0, dialect=Dialect(header=False))
    (tmp_path / "new.csv").write_text("1,7\n2,9\n4,8\n")
    found = TableReader(0, dialect=Dialect(header=False)).for_prediction(str(tmp_path / "new.csv"), trained.encoding)
    assert np.array_equal(found.splits["test"].inputs, trained.splits["train"].inputs)


def test_json_may_hold_huge_integers_beside_a_column_of_mixed_types(tmp_path):
    rows = [{"big": 2**64 * n, "x": x, "y": "ab"[n % 2]} for n, x in enumerate([1, "NA", 2.5, 2.5])]
    found = read(tmp_path, "\n".join(map(json.dumps, rows)))
    assert [spec["mean"] for spec in found.encoding["columns"]] == [1.5 * 2**64, 2]


def test_json_cells_of_several_types_are_read_as_they_are_written(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"code": 1, "tags": ["a"]}\n{"code": 2.0, "tags": "a"}')
    assert read_table(str(path))[0].to_pydict() == {"code": ["1", "2.0"], "tags": ['["a"]', "a"]}


def test_settings_name_the_dialect(tmp_path):
    content = "a:b\nгород:y\nТверь:a\nОмск:b\n".encode("koi8-r")
    found = read(tmp_path, content, dialect=Dialect(":", "koi8-r", True, 1))
    assert found.encoding["columns"][0]["categories"] == ["Омск", "Тверь"]


def test_odd_spaces_are_spaces_and_lookalikes_are_told(tmp_path):
    found = read(tmp_path, "c,y\nNew York,a\nNew\u00a0York,b\nNew  York,a\nnew york,b\n", target="y")
    assert found.encoding["columns"][0]["categories"] == ["New York", "new york"]
    assert "look alike" in found.notes[-1]


def test_years_may_be_the_header(tmp_path):
    found = read(tmp_path, "land,2001,2002,2003\nA,5.5,1.5,\nB,6.5,2.5,\nC,9.5,4.5,\n", target=2002)
    assert [spec["name"] for spec in found.encoding["columns"]] == ["land", "2001", "2003"]


def test_what_is_skipped_is_told(tmp_path):
    notes = "\n".join(read(tmp_path, SAVED["padded titles"]).notes)
    assert "2 lines above the table skipped" in notes and "1 rows of empty cells" in notes


def test_a_sheet_is_chosen_by_name_and_its_numbers_are_never_in_doubt(tmp_path):
    content = workbook(towns=TYPED, other=[["x", "written", "y"], [1.125, "1,5", "a"], [2.375, "2,5", "b"]])
    assert "'towns' is read; see data.sheet" in "".join(read(tmp_path, content).notes)
    found = read(tmp_path, content, dialect=Dialect(sheet="other"))
    assert [spec["mean"] for spec in found.encoding["columns"]] == [1.75, 2]
    with pytest.raises(InputError, match=r"no data\.sheet=town"):
        read(tmp_path, content, dialect=Dialect(sheet="town"))


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    "texts",
    [['"Never again', "fine"], ['"Open', "between", 'a 12"'], ['"Great" film', '"so-so"'], ["fine", '"']],
    ids=["never closed", "closed rows later", "closed inside the cell", "alone"],
)
def test_a_file_that_does_not_quote_gives_its_text_as_written(tmp_path, separator, texts):
    (tmp_path / "a.tsv").write_text(f"text{separator}z\n" + "".join(f"{one}{separator}y\n" for one in texts))
    assert read_table(str(tmp_path / "a.tsv"), known=["z"])[0]["text"].to_pylist() == texts


def test_a_file_of_tabs_may_still_quote(tmp_path):
    (tmp_path / "a.tsv").write_text('"text"\t"y"\n"two\nlines"\ta\n"say ""no"""\tb\n')
    assert read_table(str(tmp_path / "a.tsv"), known=["y"])[0]["text"].to_pylist() == ["two\nlines", 'say "no"']


def test_a_second_header_is_found_above_answers_that_are_all_words(tmp_path):
    answers = "".join(f"{['yes', 'no'][n % 2]},{['often', 'never', 'once'][n % 3]}\n" for n in range(30))
    found = read(tmp_path, f"Q1,Q2\nDo you ski?,How often?\n{answers}", target="Q2")
    assert found.encoding["target"]["classes"] == ["never", "often", "once"]
    assert "'Do you ski?, How often?' fits no column" in "".join(found.notes)
    # One answer that nobody else gave makes no header.
    assert len(read(tmp_path, f"Q1,Q2\nmaybe,once\n{answers}", target="Q2").splits["train"].targets) == 31


@pytest.mark.parametrize("slip", [str.upper, "{}.".format, lambda word: "".join(chr(ord(c) + 0xFEE0) for c in word)])
def test_a_rare_spelling_is_read_as_the_usual_one(tmp_path, slip):
    clean = "town,y\n" + "Oslo,yes\nBern,no\n" * 15
    found = read(tmp_path, clean.replace("Oslo,yes", f"{slip('Oslo')},{slip('yes')}", 1), target="y")
    for ours, theirs in zip(found.splits["train"][:2], read(tmp_path, clean, "y").splits["train"][:2], strict=True):
        assert np.array_equal(ours, theirs)
    assert f"{slip('Oslo')!r} is read as 'Oslo'" in "".join(found.notes)


def test_a_table_is_read_from_a_web_address(tmp_path):
    clean = read(tmp_path, text()).splits["train"]
    (tmp_path / "a b.csv.gz").write_bytes(SAVED["gzip"])
    with serving(tmp_path, "key=a%2Fb") as address:
        for name in ("rows.csv", "a%20b.csv.gz"):
            found = TableReader(-1).for_training(f"{address}/{name}?key=a%2Fb", {}, {}, 0)
            assert np.array_equal(found.splits["train"].inputs, clean.inputs)
        with pytest.raises(InputError, match=r"rows\.csv: It cannot be read.*403"):
            TableReader(-1).for_training(f"{address}/rows.csv", {}, {}, 0)


def edited_workbook(edit):
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(towns=TYPED))), io.BytesIO()
    edit(book["towns"])
    book.save(file)
    return file.getvalue()


def test_each_merged_cell_has_the_value_but_a_title_stays_one(tmp_path):
    def merge(sheet):
        sheet.insert_rows(1)
        sheet["A1"] = "Survey of towns"
        for cells in ("A1:D1", "B3:B5", "B7:C7"):
            sheet.merge_cells(cells)

    (tmp_path / "a.xlsx").write_bytes(edited_workbook(merge))
    table = read_table(str(tmp_path / "a.xlsx"))[0].to_pydict()
    assert list(table) == NAMES
    assert table["town"][:5] == ["Köln"] * 4 + ["Oslo"] and table["day"][4] == "Oslo"


def test_a_formula_gives_its_saved_value_or_a_refusal(tmp_path):
    content = edited_workbook(lambda sheet: sheet.cell(2, 1, "=1000+0.25"))

    def saved_with(value):
        with ZipFile(io.BytesIO(content)) as old, ZipFile(file := io.BytesIO(), "w") as new:
            for name in old.namelist():
                new.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%s</v>" % value, old.read(name)))
        return file.getvalue()

    for uncalculated in (content, saved_with(b"0")):  # As openpyxl and XlsxWriter leave it.
        with pytest.raises(InputError, match=r"(?s)A2 .*recalculate"):
            read(tmp_path, uncalculated)
    assert read(tmp_path, saved_with(b"1000.25")).encoding == read(tmp_path, text()).encoding


def test_a_far_cell_counts_only_if_it_has_a_value(tmp_path):
    def colour(sheet):
        sheet["XFD3"].fill = sheet["XFD1048576"].fill = openpyxl.styles.PatternFill("solid", "FFFF00")

    assert read(tmp_path, edited_workbook(colour)).encoding == read(tmp_path, text()).encoding
    with pytest.raises(InputError, match=r"XFD1048576.*10,000 columns"):
        read(tmp_path, edited_workbook(lambda sheet: sheet.cell(1048576, 16384, "x")))


def test_a_parquet_class_label_gives_classes_with_their_names(tmp_path):
    names = [f"intent {76 - number}" for number in range(77)]
    features = {"x": {"dtype": "float64", "_type": "Value"}, "y": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"x": np.arange(231.0), "y": np.arange(231) % 77})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    found = TableReader("y").for_training(str(tmp_path / "a.parquet"), {}, {}, 0)
    assert found.splits["train"].targets.tolist() == table["y"].to_pylist()
    assert found.encoding["target"]["class_names"] == shards(str(tmp_path), "y", block_rows=50).class_names == names


def test_an_error_after_a_guess_names_the_charset(tmp_path):
    with pytest.raises(InputError, match=r"(?s)lacks.*data\.charset"):
        read(tmp_path, text().encode() + b"1,\xff,2024-01-01,a\n", target="größe", dialect=Dialect(header=True))


def test_a_file_that_is_spelt_otherwise_than_the_training_file_is_refused(tmp_path):
    clean = ("town,y\n" + "Köln,a\nZürich,b\nOslo,a\n" * 20).encode()
    (tmp_path / "clean.csv").write_bytes(clean)
    (tmp_path / "upper.csv").write_bytes(clean.replace(b"K", b"k").replace(b"Oslo", b"OSL"))
    stray, sound = (read(tmp_path, content, "y").encoding for content in (clean + b"caf\xe9,a\n", clean))
    for name, encoding in (("clean.csv", stray), ("upper.csv", sound)):
        with pytest.raises(InputError, match=r"(?s)40 of its 60 .*data\.charset.*data\.allow_new_categories"):
            TableReader("y").for_prediction(str(tmp_path / name), encoding)
    assert TableReader("y", allow_new_categories=True).for_prediction(str(tmp_path / "upper.csv"), sound)
