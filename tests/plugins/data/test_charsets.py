import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import InputError
from runner.plugins.data.charsets import decode

CHARSETS_WITH_BOM = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_any_unicode_is_read_as_written(text):
    notes = []
    for content in (text.encode(), *(f"\ufeff{text}".encode(charset) for charset in CHARSETS_WITH_BOM)):
        assert decode(content, None, notes) == text
    assert not notes


@pytest.mark.parametrize("text", ["BM,x\n", "ID3,é\n", '<?xml encoding="cp1251"?>é', "a+AGE-\n", "\x1b[0m\n" * 9, "Ã©"])
def test_utf8_that_looks_like_something_else_is_still_utf8(text):
    assert decode(text.encode(), None, []) == text


@pytest.mark.parametrize("rows_before", [0, 100_000])
@pytest.mark.parametrize(
    ("rows", "charset"),
    [
        ("Тверь,да\nМосква,нет\nОмск,да\n", "cp1251"),
        ("Łódź,tak\nKraków,nie\nGdańsk,tak\nPoznań,nie\n", "cp1250"),
        ("北京,是\n上海,否\n广州,是\n", "gbk"),
        ("São Paulo,sim\nBrasília,não\n", "cp1252"),
        ("Temperature(°C),Humidity(%),Wind speed (m/s),Dew point temperature(°C)\n", "cp1252"),
    ],
    ids=["russian", "polish", "chinese", "portuguese", "one sign"],
)
def test_a_code_page_is_found_wherever_it_shows_and_is_told_with_a_sample(rows_before, rows, charset):
    text, notes = "1,a\n" * rows_before + rows, []
    assert decode(text.encode(charset), None, notes) == text
    assert next(sign for sign in rows if not sign.isascii()) in notes[0] and "data.charset" in notes[0]


def test_a_named_charset_is_used_and_is_no_guess():
    notes = []
    assert decode("Тверь".encode("cp1251"), "cp1251", notes) == "Тверь"
    assert decode("é".encode(), "cp1252", notes) == "Ã©"
    assert not notes


@pytest.mark.parametrize(
    ("content", "charset", "message"),
    [
        (b"a\nK\xf6ln\n", "utf-8", "Line 2 is not utf-8 text"),
        (codecs.BOM_UTF8 + b"a\nK\xf6ln\n", None, "Line 2 is not utf-8 text"),
        ("cut short".encode("utf-16")[:-1], None, "is not utf-16"),
        ("no mark".encode("utf-16-le"), None, "data.charset=utf-16-le"),
        (b"a", "klingon", "data.charset=klingon is unknown"),
    ],
)
def test_what_does_not_fit_is_refused(content, charset, message):
    with pytest.raises(InputError, match=message):
        decode(content, charset, [])
