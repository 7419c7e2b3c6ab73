"""The manual's Python examples run, and its links lead somewhere."""

from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {
    page: [token for token in tokens if token.type == "fence" and token.info in ("python", "py")]
    for page, tokens in PAGES.items()
}


def test_the_manual_has_examples():
    assert any(EXAMPLES.values())


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in EXAMPLES[page]:
        source = "\n" * (example.map[0] + 1) + example.content  # tracebacks give the page's line
        exec(compile(source, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", PAGES)
def test_links_to_files_exist(page):
    inline = (child for token in PAGES[page] for child in token.children or ())
    links = (urlsplit(child.attrGet("href") or child.attrGet("src") or "") for child in inline)
    paths = [link.path for link in links if link.path and not link.scheme]
    assert [path for path in paths if not ((ROOT / page).parent / path).exists()] == []
