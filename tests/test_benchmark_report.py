"""The performance page is rewritten from timings, losing rows included."""

import json

from benchmarks.report import PAGE, write_page


def test_the_page_holds_every_row_and_keeps_its_prose(tmp_path):
    common = {"ours_us": 10, "host_us": 20, "extra_mb": 7, "floor_us": 4}
    rows = [
        {"name": "a win", "rivals_us": {"First": 30, "Second": 20}, **common},
        {"name": "a loss", "rivals_us": {"Second": 5}, **common},
    ]
    timings, page = tmp_path / "timings.json", tmp_path / "performance.md"
    timings.write_text(json.dumps({"setup": "Some GPU", "suites": {"encoder": rows}}))
    page.write_text(PAGE.read_text())

    write_page(timings, page)

    text = page.read_text()
    assert "| a win | 10.0 | 30.0 (3.00×) | 20.0 (2.00×) | 40% | 20 | 7 |" in text
    assert "| a loss | 10.0 |  | 5.0 (0.50×) | 40% | 20 | 7 |" in text
    assert "### Sparse MLA decode" not in text
    assert text.startswith(PAGE.read_text().partition("<!-- timings -->")[0])
    assert "0.50×" in page.with_suffix(".svg").read_text()
