"""The manual stays true: its Python runs, its links lead somewhere, and its reference is current."""

import re
import subprocess
import sys

import pytest

from tests.ranks import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    blocks = re.findall(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [code for excused, code in blocks if not excused]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_a_pages_snippets_run_in_order(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text("\n".join(snippets(page)))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_config_reference_is_current():
    command = [sys.executable, ROOT / "scripts" / "config_reference.py"]
    generated = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert generated == (ROOT / "docs" / "configuration.md").read_text(), "Run `make docs`."
