"""One name means one type."""

import re
from collections import Counter
from pathlib import Path

SOURCES = Path(__file__).parents[2] / "src"


def test_no_two_headers_define_a_type_of_one_name():
    ending = re.compile(r"^(?:\}|typedef .*?|struct) ?(kiln_\w+)(?:;| \{)", re.MULTILINE)
    forward = re.compile(r"^(?:typedef struct (kiln_\w+) \1|struct kiln_\w+);", re.MULTILINE)
    texts = [forward.sub("", path.read_text()) for path in SOURCES.rglob("*.h")]
    counts = Counter(name for text in texts for name in set(ending.findall(text)))
    assert "kiln_target" in counts
    assert [name for name, count in counts.items() if count > 1] == []
