"""The Python blocks of each page run, in order, as one script."""

import re

import pytest

from frameworks import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
@pytest.mark.slow
def test_code_runs(page, tmp_path):
    if "import warp" in code_of(page):
        pytest.importorskip("warp", reason="the page needs Warp")
    (tmp_path / "page.py").write_text(code_of(page))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    python("page.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists()
