"""Links between the pages lead somewhere, and the pages that list things are complete."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "examples/README.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_one_page_lists_the_environment_variables():
    folders = ("cli", "hosts", "python", "src")
    files = [path for name in folders for path in (ROOT / name).rglob("*")]
    code = "".join(path.read_text() for path in files if path.suffix in (".c", ".py"))
    used = {re.sub("(?<=^KILN_ENV_).*", "*", name) for name in re.findall(r'"(KILN_\w+)"', code)}
    page = (ROOT / "docs/environment.md").read_text()
    assert used == set(re.findall(r"^\| `(KILN_[\w*]+)`", page, re.MULTILINE))
