"""`kiln serve` on loopback, with OpenAI's own client."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import pytest
from checkpoints import seeded, write
from huggingface_hub import hf_hub_download
from prometheus_client.parser import text_string_to_metric_families
from smollm import NAME

from tensorkiln import LLM, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions
KEY = "secret"
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """Seeded weights, which are quick, with a real tokenizer and template."""
    sizes = {"vocab_size": 49200, "hidden_size": 24, "max_position_embeddings": 4096}
    folder = write(tmp_path_factory.mktemp("tiny"), *seeded(**sizes))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes(Path(hf_hub_download(NAME, name)).read_bytes())
    LLM(folder, device="cpu", block_size=16, pages=256).save(folder / "tiny.plan")
    return folder / "tiny.plan"


@pytest.fixture(scope="module")
def llm(plan):
    return LLM(plan, device="cpu", pages=256)


@contextlib.contextmanager
def serving(plan, *flags):
    line = [sys.executable, "-m", "tensorkiln", "serve", plan, "--served-model-name", "tiny"]
    line += ["--port", "0", "--device", "cpu", "--pages", "256", *flags]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            found = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())
            assert found, server.stderr.read()
            yield found.group()
        finally:
            server.terminate()
        assert server.stderr.read() == ""


@pytest.fixture(scope="module")
def url(plan):
    with serving(plan, "--api-key", KEY, "--max-body-bytes", "100000") as address:
        yield address


def client_of(url, kind=openai.OpenAI, key=KEY):
    return kind(base_url=f"{url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(url):
    return client_of(url)


def fetch(url, data=None, **headers):
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {KEY}", **headers})
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as failure:
        return failure.code, json.load(failure)["error"]["message"]


def metrics(url):
    families = text_string_to_metric_families(fetch(f"{url}/metrics")[1])
    return {sample.name: sample.value for family in families for sample in family.samples}


def metrics_when_idle(url):
    deadline = time.monotonic() + 30
    while (now := metrics(url))["kiln_free_pages"] < now["kiln_pages"] or now["kiln_waiting"]:
        assert time.monotonic() < deadline, now
        time.sleep(0.05)
    return now


def test_chat_whole_and_streamed(client, llm):
    expected = llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=12))[0]
    reply = client.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2)
    choice, prompt_tokens = reply.choices[0], len(expected.prompt_token_ids)
    assert (choice.message.role, choice.message.content) == ("assistant", expected.outputs[0].text)
    assert (choice.finish_reason, reply.usage.total_tokens) == ("length", prompt_tokens + 12)
    assert len(choice.logprobs.content) == 12
    for entry in choice.logprobs.content:
        assert entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob

    *chunks, last = client.chat.completions.create(
        **CHAT, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [
        chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason
    ] == ["length"]
    assert last.usage.prompt_tokens_details.cached_tokens == (prompt_tokens - 1) // 16 * 16

    text = choice.message.content
    stopped = client.chat.completions.create(**CHAT, stop=[text[9:14]]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (
        text[: text.find(text[9:14])],
        "stop",
    )


def test_completions(client, llm):
    prompts = ["One", "Two and three"]
    reply = client.completions.create(model="tiny", prompt=prompts, n=2, seed=3, max_tokens=5)
    expected = llm.generate(prompts, SamplingParams(n=2, seed=3, max_tokens=5))
    assert [(choice.index, choice.text) for choice in reply.choices] == list(
        enumerate(output.text for result in expected for output in result.outputs)
    )
    tokens = llm.text.encode(prompts[1])
    echoed = client.completions.create(
        model="tiny", prompt=tokens, max_tokens=1, temperature=0, echo=True, logprobs=1
    ).choices[0]
    assert echoed.text.startswith(prompts[1])
    assert echoed.logprobs.tokens[:3] == ["Two", " and", " three"]
    assert echoed.logprobs.text_offset == [0, 3, 7, 13]
    assert echoed.logprobs.token_logprobs[0] is None


def test_a_prompt_can_be_scored_with_no_answer(client):
    request = {"model": "tiny", "prompt": "Two and three", "echo": True, "logprobs": 1}
    scored, longer = (client.completions.create(**request, max_tokens=n) for n in (0, 1))
    assert (scored.choices[0].text, scored.usage.completion_tokens) == ("Two and three", 0)
    wanted = longer.choices[0].logprobs.token_logprobs[:-1]
    assert scored.choices[0].logprobs.token_logprobs == wanted


def test_a_null_asks_for_nothing_and_the_newer_limit_wins(client):
    unset = {"reasoning_effort": None, "service_tier": None, "stop": None}
    reply = client.chat.completions.create(**CHAT, **unset, max_completion_tokens=2)
    assert reply.usage.completion_tokens == 2


def test_a_schema(client):
    class Verdict(openai.BaseModel):
        guilty: bool

    reply = client.chat.completions.parse(**{**CHAT, "max_tokens": 40}, response_format=Verdict)
    assert reply.choices[0].message.parsed.guilty in (True, False)


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "other"}, 404, 'no model "other"'),
        ({"temperature": -1}, 400, "temperature must be"),
        ({"max_tokens": "ten"}, 400, "max_tokens"),
        ({"messages": []}, 400, "no messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "must be text"),
        (
            {"messages": [{"role": "user", "content": "a " * 5000}], "stream": True},
            400,
            "holds 4096",
        ),
        ({"messages": [{"role": "user", "content": "a" * 100000}]}, 413, "over 100000 bytes"),
        ({"logit_bias": {"60000": 1}}, 400, "the token 60000"),
        ({"logit_bias": {"5": 101}, "stream": True}, 400, "from -100 to 100"),
        ({"tools": [{"type": "function"}]}, 400, "tools are not supported"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort: it is not supported"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            400,
            "cannot use this schema",
        ),
    ],
)
def test_errors_have_openais_form(changes, status, message, client):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**{**CHAT, **changes})
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert message in caught.value.body["message"]


def test_the_other_endpoints_and_the_key(url, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.AuthenticationError):
        client_of(url, key="wrong").models.list()
    assert fetch(f"{url}/health", Authorization="")[0] == 200
    assert fetch(f"{url}/v1/completions", b"{")[0] == 400
    assert fetch(f"{url}/v1/absent") == (404, "Not Found")


def test_a_full_queue_and_a_server_with_no_key(plan):
    with serving(plan, "--max-queue", "2") as url:
        client = client_of(url)
        long = {**CHAT, "max_tokens": 4000, "extra_body": {"ignore_eos": True}, "n": 2}
        with (
            client.chat.completions.create(**long, stream=True),
            pytest.raises(openai.RateLimitError),
        ):
            client.chat.completions.create(**CHAT)
        metrics_when_idle(url)
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**long, timeout=0.2)
        assert metrics_when_idle(url)["kiln_generated_tokens_total"] < 8000
        assert client.chat.completions.create(**CHAT).choices
        assert fetch(f"{url}/v1/models", Origin="https://site.example")[0] == 403
        assert fetch(f"{url}/v1/models", Origin="http://localhost:3000")[0] == 200


def test_200_clients_of_which_a_third_leave(url, llm):
    prompts = [[100 + i % 7] * 20 + [i + 10] * (1 + i % 23) for i in range(200)]
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    expected = [result.outputs[0].text for result in llm.generate(prompts, params)]

    async def visit(client, i):
        leaves, text = i % 3 == 0, ""
        options = {"temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
        async with await client.completions.create(
            model="tiny", prompt=prompts[i], max_tokens=3000 if leaves else 8, **options
        ) as stream:
            async for chunk in stream:
                text += chunk.choices[0].text
                if leaves:
                    size = min(len(text), len(expected[i].rstrip("\ufffd")))
                    return text[:size] == expected[i][:size]
        return text == expected[i]

    async def crowd():
        async with client_of(url, openai.AsyncOpenAI) as client:
            assert all(await asyncio.gather(*(visit(client, i) for i in range(200))))
        return metrics_when_idle(url)

    warm, later = asyncio.run(crowd()), asyncio.run(crowd())
    assert later["kiln_generated_tokens_total"] < 2 * 67 * 3000 / 4
    assert later["process_resident_memory_bytes"] < warm["process_resident_memory_bytes"] + 8e6
