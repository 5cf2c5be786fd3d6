"""A real model, from its name on the hub: its tokens, its text and the commands."""

import json
import subprocess
import sys

import openai
import pytest
from smollm import CONVERSATIONS, NAME, NEW_TOKENS, RECORDED

import tensorkiln as kiln
from manual import Reader, blocks
from tensorkiln import LLM, SamplingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def run_kiln(*arguments, **options):
    line = [sys.executable, "-m", "tensorkiln", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def llm():
    with LLM(NAME, device="cpu", pages=64) as model:
        yield model


def test_greedy_tokens_are_those_of_transformers(llm):
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, min_tokens=NEW_TOKENS)
    outputs = [result.outputs[0] for result in llm.chat(CONVERSATIONS, params)]
    assert [output.token_ids for output in outputs] == json.loads(RECORDED.read_text())
    assert [output.text for output in outputs] == [
        llm.text.decode(output.token_ids, skip_special_tokens=True) for output in outputs
    ]


def test_a_stream_holds_back_half_characters_and_stop_strings(llm):
    def pieces(**changes):
        params = SamplingParams(temperature=0, regex="🦓 one two three", **changes)
        return [
            (d.text, d.stop_reason) for d in llm.stream("Say", params) if d.text or d.stop_reason
        ]

    assert pieces()[0] == ("🦓", None)
    assert "".join(text for text, _ in pieces(stop="three four")) == "🦓 one two three"
    stopped = pieces(stop=["three", "ne tw"])
    assert ("".join(text for text, _ in stopped), stopped[-1][1]) == ("🦓 o", "ne tw")
    assert pieces(max_tokens=1) == [("\ufffd", None)]


def test_an_answer_follows_its_schema(llm):
    city = {"type": "string", "maxLength": 12}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    schema["additionalProperties"] = False
    params = SamplingParams(n=2, seed=0, max_tokens=40, json_schema=schema)
    for output in llm.chat(QUESTION, params)[0].outputs:
        assert (list(json.loads(output.text)), output.finish_reason) == (["city"], "stop")
    with pytest.raises(kiln.Error, match="cannot use this schema"):
        llm.chat(QUESTION, SamplingParams(json_schema={"type": "city"}))


def test_the_manuals_page_from_the_wheel(tmp_path):
    reader = Reader(tmp_path)
    (_, commands), program = blocks("docs/language-models.md")
    install, chat, build, serve = (line.partition("#")[0] for line in commands.splitlines())
    reader.run("sh", install)
    typed = "What is the capital of France?\nAnd of Italy?\n"
    answers = reader.run("sh", f"{chat} --temperature 0 --max-tokens 12", typed)
    assert "Paris" in answers.splitlines()[0]
    assert "Rome" in answers
    reader.run("sh", build)
    assert (tmp_path / "smollm.plan").stat().st_size < 150e6
    with reader.start("sh", f"exec {serve} --port 0") as server:
        try:
            address = server.stdout.readline().split()[-1]
            answer = openai.OpenAI(base_url=address, api_key="none").chat.completions.create(
                model="smollm.plan", messages=QUESTION, temperature=0, max_tokens=12
            )
        finally:
            server.terminate()
    assert "Paris" in answer.choices[0].message.content
    assert "Paris" in reader.run(*program)


def test_the_commands_explain_mistakes(tmp_path):
    result = run_kiln("chat", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert (
        result.stderr == f"kiln: error: {tmp_path} has no config.json, so it is not a checkpoint\n"
    )
    assert "--api-key KEY, or --no-api-key" in run_kiln("serve", NAME, "--host", "0.0.0.0").stderr
    assert "cannot" in run_kiln("build", "absent/model.onnx", "-o", tmp_path / "x.plan").stderr
