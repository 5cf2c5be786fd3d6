"""docs/operators.md lists what the library supports. Run this file to write its lists again."""

import itertools
import textwrap
from pathlib import Path

import onnx

from tensorkiln._library import library

PAGE = Path(__file__).resolve().parents[2] / "docs/operators.md"
MARKER = "<!-- What follows is written by tests/onnx/test_onnx_documentation.py. -->\n"


def section(title, names):
    return f"\n## {title} ({len(names)})\n\n{textwrap.fill(', '.join(sorted(names)), 100)}\n"


def current_page():
    rows = itertools.takewhile(bool, map(library.kiln_operator_at, itertools.count()))
    supported = {row.decode() for row in rows}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    vendor = {name for name in supported if name.startswith(("com.microsoft.", "com.ms."))}
    native = {name for name in supported if name.startswith("kiln.")}
    lists = {
        "Standard operators": supported & standard,
        "Standard operators that are refused by default": standard - supported,
        "ONNX Runtime's operators, in the domain com.microsoft": {
            name.removeprefix("com.microsoft.") for name in vendor
        },
        "Kiln's own operators": native,
        "Retired and unofficial operators": supported - standard - vendor - native,
    }
    introduction = PAGE.read_text().partition(MARKER)[0]
    return introduction + MARKER + "".join(itertools.starmap(section, lists.items()))


def test_the_page_of_operators_is_current():
    assert PAGE.read_text() == current_page()


if __name__ == "__main__":
    PAGE.write_text(current_page())
