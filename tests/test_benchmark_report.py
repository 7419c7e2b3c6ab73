"""The performance page is rewritten from results, losing rows and missing rivals included."""

import json

import pytest

from benchmarks.harness import Case, MissingRival, checked_contenders
from benchmarks.report import PAGE, write_page

COMMON = {"ours_us": 10, "host_us": 20, "extra_mb": 7, "floor_us": 4}
ROWS = [
    {"name": "a win", "rivals_us": {"First": 30, "Second": 20, "twinhull bf16": 1}, **COMMON},
    {"name": "a loss", "rivals_us": {"Second": 5}, "skipped": {"First": "not here"}, **COMMON},
]


def test_the_page_holds_every_row_and_keeps_the_rest(tmp_path):
    results = [
        {"sm80": {"setup": "Some GPU", "tables": {"encoder": ROWS}}},
        {"layers": {"setup": "", "tables": {"V": {"Decode": {"twinhull": 2, "Stock": 3}}}}},
    ]
    files, page = [tmp_path / name for name in "ab"], tmp_path / "performance.md"
    for file, sections in zip(files, results, strict=True):
        file.write_text(json.dumps(sections))
    page.write_text(PAGE.read_text())

    write_page(files, page)

    text = page.read_text()
    assert "| V: Decode | 2.0 | 3.0 (1.50×) |" in text
    sm80 = text.partition("<!-- sm80 -->")[2].partition("<!-- end of sm80 -->")[0]
    assert "0.50× to 2.00×, median 1.25×; behind on 1 of 2 rows" in sm80
    assert "| a loss | 10.0 |  | 5.0 (**0.50×**) |  | 40% | 20 | 7 |" in sm80
    assert "Skipped First: not here" in sm80
    assert "Sparse MLA" not in sm80
    kept = PAGE.read_text().partition("<!-- end of sm80 -->")[2].partition("<!-- chart -->")[0]
    assert "<!-- sm90 -->" in kept
    assert kept in text
    assert "sm80: Encoder attention" in page.with_suffix(".svg").read_text()


def test_a_rival_that_is_missing_or_wrong_is_skipped_but_twinhull_is_not():
    def missing():
        raise MissingRival("not installed")

    def check(contender, result):
        if result != 1:
            raise AssertionError(f"{contender} is wrong")

    def contenders(rivals):
        return checked_contenders(Case(name="", ours=lambda: 1, rivals=rivals, check=check))

    timed, skipped = contenders({"A": lambda: 1, "B": missing, "C": lambda: 2})
    assert list(timed) == ["twinhull", "A"]
    assert skipped == {"B": "not installed", "C": "C is wrong"}
    with pytest.raises(AssertionError, match="twinhull bf16 is wrong"):
        contenders({"twinhull bf16": lambda: 2})
