"""The README and the page on installing. tests/pytorch and tests/llm follow other first pages."""

import re
import shlex

from doctor.fakes import Machine
from manual import ROOT, Reader, blocks


def test_the_readme_names_goals_that_exist_and_starts_with_two_that_ci_runs():
    def goals(text):
        return set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.M))

    rules = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert goals((ROOT / "README.md").read_text()) <= set(rules)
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


def test_the_page_on_installing_from_the_wheel(tmp_path):
    machine = Machine(tmp_path / "machine")
    machine.toolkit("11.8")
    chosen = machine.toolkit("12.2")
    machine.write("opt/TensorRT-10.3.0.26/lib/libnvinfer.so.10.3.0", "")
    install, switch = (text for _, text in blocks("docs/install.md"))
    reader = Reader(tmp_path)
    # The doctor may rightly find a fault in this machine's CUDA.
    assert "CPU" in reader.run("sh", f"{install.rstrip()} || [ $? = 1 ]")
    root = shlex.quote(str(machine.root))
    on_machine = f'unset CUDA_HOME; kiln() {{ command kiln "$@" --root {root}; }}'
    script = "".join(f'{line}\necho "home=$CUDA_HOME"\n' for line in switch.splitlines())
    homes = re.findall(r"^home=(.*)", reader.run("sh", f"{on_machine}\n{script}"), re.M)
    assert homes == ["", str(chosen.with_name("cuda-11.8")), str(chosen), ""]
