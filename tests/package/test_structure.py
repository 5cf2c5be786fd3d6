"""Rules of the source tree that no compiler enforces."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src"

PORTABLE_HEADERS = (
    "assert|ctype|errno|fenv|float|inttypes|limits|math|setjmp|stdalign|stdarg|stdatomic|stdbool|"
    "stddef|stdint|stdio|stdlib|string|immintrin|arm_neon|cpuid|sanitizer/asan_interface"
)
# Those headers declare these too, but they are not standard C, or they follow the host's locale or
# code page.
SYSTEM_FUNCTIONS = (
    "getenv|setenv|fopen|freopen|remove|rename|system|popen|tmpfile|mkstemp|mkdtemp|realpath|"
    "getline|asprintf|vasprintf|open_memstream|strdup|strndup|strsep|strtok|strtok_r|strnlen|"
    "strcasecmp|strncasecmp|strcasestr|strchrnul|stpcpy|mempcpy|memmem|memrchr|qsort_r|"
    "reallocarray|posix_memalign|aligned_alloc|drand48|strtod|strtof|atof|vsnprintf"
)


def code_of(path):
    """Without comments and the contents of literals, and with every line in its place."""
    skipped = r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    return re.sub(skipped, lambda found: "\n" * found[0].count("\n"), path.read_text(), flags=re.S)


def line_of(code, offset):
    return code.count("\n", 0, offset) + 1


def system_uses(code):
    for found in re.finditer(r"#\s*include\s*<(.*?)(?:\.h)?>", code):
        if not re.fullmatch(PORTABLE_HEADERS, found[1]):
            yield line_of(code, found.start())
    for found in re.finditer(rf"(?<![\w.>])({SYSTEM_FUNCTIONS})\s*\(", code):
        yield line_of(code, found.start())


def bare_returns(code):
    """A return under a guard would leave it in place, for a later raise to jump into a dead frame.

    A guard is left by `return kiln_guard_leave()`, or by that call as a statement for the rest of
    its block.
    """
    tokens = re.compile(r"[{}]|\breturn\b[^;]*|(?<=[;{}])\s*kiln_guard_leave\(\);")
    for guard in re.finditer(r"(?<!define )\bKILN_GUARD\(", code):
        has_left = [False]  # for each open block
        for token in tokens.finditer(code, guard.end()):
            if token[0] == "{":
                has_left.append(has_left[-1])
            elif token[0] == "}":
                has_left.pop()
                if not has_left:
                    break
            elif not token[0].startswith("return"):
                has_left[-1] = True
            elif not has_left[-1] and token[0].split() != ["return", "kiln_guard_leave()"]:
                yield line_of(code, token.start())


def faults(find, paths):
    return [f"{path.relative_to(SOURCES)}:{n}" for path in paths for n in find(code_of(path))]


def is_of_a_system(path):
    return path.parent.parent == SOURCES / "base"


def test_only_a_subfolder_of_base_touches_the_system():
    portable = [path for path in SOURCES.rglob("*.[ch]") if not is_of_a_system(path)]
    assert len(portable) > 100
    assert faults(system_uses, portable) == []
    assert [path.name for path in portable if re.search(r'"base/\w+/', path.read_text())] == []


def ladder():
    """The folders as docs/architecture.md lists them: each may include only those that follow."""
    page = (SOURCES.parent / "docs/architecture.md").read_text()
    rungs = page.split("## The ladder")[1].split("\n## ")[0].splitlines()
    return [
        name
        for rung in rungs
        if rung[:3] == "| `"
        for name in re.findall(r"`(\w+)`", rung.split("|")[1])
    ]


def includes_from_above(folder, text, order):
    included = re.findall(r'#\s*include\s*"(\w+)/', text)
    return [
        name for name in included if name != "kiln" and name not in order[order.index(folder) :]
    ]


def test_no_include_goes_up_the_ladder():
    order = ladder()
    assert sorted(order) == sorted(path.name for path in SOURCES.iterdir())
    for path in SOURCES.rglob("*.[ch]"):
        folder = path.relative_to(SOURCES).parts[0]
        assert includes_from_above(folder, path.read_text(), order) == [], path


def test_an_include_from_above_is_noticed():
    text = '#include "base/os.h"\n#include "kiln/types.h"\n#include "builder/tuner.h"'
    assert includes_from_above("runtime", text, ladder()) == ["builder"]


def test_what_lies_outside_the_library_includes_only_its_public_headers():
    for outside in ("cli", "examples", "hosts"):
        for path in (SOURCES.parent / outside).rglob("*.[ch]*"):
            if path.suffix in (".c", ".h", ".cpp"):
                included = re.findall(r'#\s*include\s*"(.*?)"', path.read_text())
                assert not [name for name in included if (SOURCES / name).is_file()], path


def test_no_function_returns_under_its_guard():
    assert faults(bare_returns, SOURCES.rglob("*.[ch]")) == []


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("#include <stdio.h>\n#include <unistd.h>\n# include <sys/stat.h>", [2, 3]),
        ("kiln_file_remove(x); list->remove(x);\nstrsep(&x, y);", [2]),
    ],
)
def test_the_system_is_noticed(code, lines):
    assert list(system_uses(code)) == lines


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        ("if (x) {\n return kiln_guard_leave(); }", []),
        ("if (x)\n return KILN_OK;", [2]),
        ("if (x) { kiln_guard_leave(); return 1; }\n return 2;", [2]),
        ("if (x) kiln_guard_leave();\n return 2;", [2]),
        ("kiln_guard_leave();\n if (x) { return 1; }", []),
    ],
)
def test_a_bare_return_is_noticed(body, lines):
    code = f"int f() {{ if (y) return 0; KILN_GUARD(e); {body} }} int g() {{ return 0; }}"
    assert list(bare_returns(code)) == lines
