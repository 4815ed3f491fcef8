import os

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.config import secrets


@pytest.fixture(autouse=True)
def own_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    secrets.begin_command()


def values(override):
    parsed = OverridesParser.create().parse_override(override)
    found = list(parsed.sweep_iterator()) if parsed.is_sweep_override() else [parsed.value()]
    return [getattr(one, "text", one) for one in found]


@pytest.mark.parametrize(
    "override",
    [
        "a=http://user:SECRET@host/t.csv",
        "a=https://SECRET@host:80/t.csv",
        "a='postgresql://user:p@SECRET,x@host/db?password=SECRET2&ssl=1'",
        r"a=https://host/t.csv?sig\=SECRET\=\=",
        "a='zip://t.csv::https://host/t.zip?SECRET'",
        "a='http://host/t?id=SECRET1','http://host/t?id=SECRET2'",
        'a={b:["s3://key:SECRET@bucket/x",1]}',
    ],
)
def test_an_override_loses_its_credentials_and_keeps_its_meaning(override):
    stored = secrets.stored_override(override)
    assert "SECRET" not in stored and secrets.revealed(values(stored)) == values(override)
    assert secrets.stored_override(stored) == stored


@pytest.mark.parametrize(
    "text",
    [
        *["https://host/t.csv?format=csv&raw=true", "s3://bucket/part-?.parquet", "https://host/part-?.csv"],
        *["ssh://user@host", "abfs://container@account/t.csv", "sqlite:///x.db?timeout=100000", "hf://a/b@main/t"],
    ],
)
def test_an_address_without_credentials_stays(text):
    assert secrets.without_credentials(text) == text


def test_a_urls_credentials_are_concealed_in_parts_and_escaped():
    secrets.without_credentials("https://me:p%40ssword@host/t?expires=604800&sig=c2VjcmV0%2B")
    message = secrets.concealed("403 for p@ssword, c2VjcmV0+ and c2VjcmV0%2B after 604800 s")
    assert "ssword" not in message and "c2Vj" not in message and "604800" in message


@pytest.mark.parametrize(
    ("text", "is_plain"),
    [
        *[("3e-4", True), ("False", True), ("/mnt/absent/rows.csv", True), ("~/rows", True), ("tests/new.csv", True)],
        *[("hf_abcdef", False), ("/" + "aB3" * 13, False), ("aB3/" * 10, False), ("https://host/x", False)],
    ],
)
def test_which_text_is_stored(text, is_plain, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    assert secrets.is_plain(text) == is_plain
