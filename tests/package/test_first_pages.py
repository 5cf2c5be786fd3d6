"""The README, from the wheel. tests/pytorch and tests/llm follow the other first pages."""

import re

from manual import ROOT, Reader, blocks


def test_the_readme_names_goals_that_exist_and_starts_with_two_that_ci_runs():
    def goals(text):
        return set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M))

    phony = re.search(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)[1]
    assert goals((ROOT / "README.md").read_text()) <= set(phony.split())
    in_ci = re.search(r"for goal in (.*);", (ROOT / ".ci/run").read_text())[1]
    assert goals(blocks("README.md")[0][1]) == {"demo", "test"} <= set(in_ci.split())


def test_make_test_does_not_list_what_it_skips():
    assert " -rfE " in re.search(r"^PYTEST := .*", (ROOT / "Makefile").read_text(), re.MULTILINE)[0]


def test_the_readme_from_the_wheel(tmp_path):
    reader = Reader(tmp_path)
    assert "deprecated" not in reader.wheel.with_name("log").read_text().lower()
    commands, program = (reader.run(*block) for block in blocks("README.md")[1:])
    assert "Latency" in commands
    assert program == "(1, 10)\n"
    assert str(tmp_path) in reader.run("sh", "ldd venv/lib/*/site-packages/tensorkiln/kiln")
    # The wheel has a plugin's headers, too.
    compiler = 'cc -fsyntax-only -I"$(XDG_DATA_HOME=$PWD kiln sdk)/include"'
    reader.run("sh", f"{compiler} examples/plugin/repeat_rows.c")
