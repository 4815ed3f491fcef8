"""A large table keeps its categories and texts as codes, and gives the rows of the expanded table."""

import tracemalloc

import numpy as np
import pytest
import torch
import yaml
from sklearn.preprocessing import OneHotEncoder

from runner.plugins.data.table import preparing
from runner.plugins.data.table.dataset import CompactRows, table
from tests.support.runs import REPOSITORY


def loaded(path, lines):
    path.write_text("\n".join(lines))
    settings = yaml.safe_load((REPOSITORY / "conf/data/table.yaml").read_text())
    del settings["_target_"]
    return table(**settings | {"path": str(path), "target": "y", "val_size": 0, "test_size": 0})


def test_codes_give_the_bits_and_the_hash_of_the_expanded_table(tmp_path, monkeypatch):
    words = ["", "?!", *(f"the card {n} is {n % 7} late" for n in range(598))]
    # The repeated number gives the regression a gain below 1.
    lines = ["a,b,c,d,kind,note,day,y"] + [
        f"{f'{n % 9}.5,' * 4}{['u', 'v', ''][n % 3]},{note},2024-02-{n % 28 + 1:02},{n}.5"
        for n, note in enumerate(words)
    ]
    expanded = loaded(tmp_path / "a.csv", lines)
    monkeypatch.setattr(preparing, "MAX_EXPANDED", 0)
    compact = loaded(tmp_path / "a.csv", lines)["train"]
    assert isinstance(compact, CompactRows) and expanded.encoding["gain"] < 1
    assert compact.content_hash() == expanded["train"].content_hash()
    for rows in ([599, 0, 1, 7, 7], [0], []):
        rows = np.array(rows, np.int64)
        assert all(map(torch.equal, compact.fetch_rows(rows), expanded["train"].fetch_rows(rows)))


@pytest.mark.slow
def test_a_table_of_many_categories_is_never_expanded_whole(tmp_path):
    towns = np.char.add("town", np.random.RandomState(0).randint(0, 900, (100_000, 8)).astype(str))
    lines = ["a,b,c,d,e,f,g,h,y", *(f"{','.join(row)},{n % 2}" for n, row in enumerate(towns.tolist()))]
    tracemalloc.start()
    try:
        rows = loaded(tmp_path / "a.csv", lines)["train"]
        rows.content_hash()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000 * 8 * 900 * 4 / 30  # A thirtieth of the expanded table.
    some = np.array([99_999, 5, 4321])
    assert np.array_equal(rows.fetch_rows(some)[0], OneHotEncoder().fit(towns).transform(towns[some]).toarray())
