"""However requests are scheduled, each gets what it would get alone; and how tokens are drawn."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import PROMPT, VOCABULARY, seeded, write

import tensorkiln as kiln
from tensorkiln import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
KINDS = [
    GREEDY,
    SamplingParams(temperature=0.8, seed=1, max_tokens=30, stop_token_ids=range(0, 300, 20)),
    SamplingParams(temperature=0.3, top_k=5, top_p=0.9, seed=2, max_tokens=21, logprobs=2),
    replace(GREEDY, prompt_logprobs=1, logit_bias={7: 5, 9: 5}),
]
LOOKING_BACK = [
    replace(GREEDY, repetition_penalty=1.4, frequency_penalty=0.5),
    SamplingParams(allowed_token_ids=[3, 5, 300], seed=3),
]


@pytest.fixture(scope="module")
def build(device, tmp_path_factory):
    def engine(config, weights):
        folder = write(tmp_path_factory.mktemp("model"), config, weights)
        options = {"precision": "fp32", "block_size": 16, "optimization_level": 0}
        return LLM(folder, device=device, pages=16, **options).engine

    return engine


@pytest.fixture(scope="module")
def engine(build):
    return build(*seeded())


@pytest.fixture(scope="module")
def draft(build):
    config, weights = seeded()
    weights["model.layers.1.mlp.down_proj.weight"] *= 0.7
    return build(config, weights)


@pytest.fixture(scope="module")
def llm(engine):
    return LLM(engine, pages=256, max_num_seqs=128)


@pytest.fixture(scope="module")
def work(engine):
    """Prompts that share prefixes and end astride pages' edges, with what each gives alone."""
    random = np.random.default_rng(0)
    prompts = [PROMPT[:n] for n in (1, 15, 16, 17, 32, 33, 41, 41)]
    prompts += [PROMPT[:n] + random.integers(0, VOCABULARY, 30).tolist() for n in (0, 16, 35, 40)]
    params = (KINDS * 3)[:10] + LOOKING_BACK
    plain = LLM(engine, pages=16, enable_prefix_caching=False, run_ahead=False)
    return prompts, params, [plain.generate(*pair)[0] for pair in zip(prompts, params, strict=True)]


def wait_until_idle(llm):
    deadline = time.monotonic() + 30
    while llm.status["free_pages"] < llm.status["pages"] or llm.status["waiting"]:
        assert time.monotonic() < deadline, llm.status
        time.sleep(0.01)


def numbers(positions):
    return [x.logprob for position in positions or [] if position for x in position.values()]


@pytest.mark.parametrize(
    ("options", "happens"),
    [
        ({}, "cached_tokens"),
        ({"max_num_batched_tokens": 7}, "cached_tokens"),
        ({"max_num_seqs": 3, "run_ahead": True}, "cached_tokens"),
        ({"pages": 9, "run_ahead": False}, "preemptions"),
        ({"pages": 9, "run_ahead": True, "max_num_batched_tokens": 21}, "preemptions"),
        ({"num_speculative_tokens": 3}, "accepted_tokens"),
        ({"num_speculative_tokens": 5, "pages": 9}, "accepted_tokens"),
        ({"draft_model": True}, "accepted_tokens"),
        ({"draft_model": True, "pages": 9, "max_num_batched_tokens": 13}, "preemptions"),
    ],
    ids=str,
)
def test_scheduling_changes_no_answer(options, happens, engine, draft, work):
    prompts, params, expected = work
    if "draft_model" in options:
        options = {**options, "draft_model": draft}
    llm = LLM(engine, **{"pages": 128, **options})
    for count in (len(prompts), 10):  # the second time, with a warm cache and no looking back
        for found, alone in zip(
            llm.generate(prompts[:count], params[:count]), expected, strict=False
        ):
            a, b = found.outputs[0], alone.outputs[0]
            assert (a.token_ids, a.finish_reason) == (b.token_ids, b.finish_reason)
            assert numbers(a.logprobs) == pytest.approx(numbers(b.logprobs), abs=1e-4)
            assert numbers(found.prompt_logprobs) == pytest.approx(
                numbers(alone.prompt_logprobs), abs=1e-4
            )
    wait_until_idle(llm)
    assert llm.status[happens] > 0


def next_logprobs(llm, prompt):
    row = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=-1))[0].outputs[0].logprobs[0]
    return np.array([row[token].logprob for token in range(VOCABULARY)])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 4},
        {"top_p": 0.6},
        {"top_p": 0},
        {"top_k": 70, "top_p": 0.5, "temperature": 2},
        {"min_p": 0.2},
        {"allowed_token_ids": [0, 8, 255, 256, 300], "logit_bias": {8: 1.5}},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_right_distribution(changes, llm):
    p = SamplingParams(n=1000, max_tokens=1, seed=5, **changes)
    logits = next_logprobs(llm, PROMPT[:1])
    for token, bias in (p.logit_bias or {}).items():
        logits[token] += bias
    chances = np.exp(logits / p.temperature)
    chances *= np.isin(np.arange(VOCABULARY), p.allowed_token_ids or range(VOCABULARY))
    order = np.argsort(-chances)
    chances[order[p.top_k or VOCABULARY :]] = 0
    is_past = np.cumsum(chances[order])[:-1] >= p.top_p * chances.sum()
    chances[order[1:][is_past]] = 0
    chances[chances < p.min_p * chances.max()] = 0
    chances /= chances.sum()

    drawn = [output.token_ids[0] for output in llm.generate(PROMPT[:1], p)[0].outputs]
    counts = np.bincount(drawn, minlength=VOCABULARY)
    assert not counts[chances == 0].any()
    assert counts[chances > 0.012].all()
    for ranking in (order, np.arange(VOCABULARY)):  # Kolmogorov and Smirnov's test, at 0.1%
        assert np.abs(np.cumsum((counts / p.n - chances)[ranking])).max() < 1.95 / p.n**0.5


def test_presence_and_frequency_count_the_answers_tokens(llm):
    bias = {4: 9.0, 5: 8.0, 6: 8.0}
    p = replace(GREEDY, presence_penalty=0.7, frequency_penalty=0.9, logit_bias=bias, logprobs=-1)
    output = llm.generate([4, 4, 5], p)[0].outputs[0]
    uses = np.zeros(VOCABULARY)
    for token, row in zip(output.token_ids, output.logprobs, strict=True):
        logits = np.array([row[t].logprob + bias.get(t, 0) for t in range(VOCABULARY)])
        assert token == np.argmax(logits - 0.9 * uses - 0.7 * (uses > 0))
        uses[token] += 1
    assert uses.max() > 2


def test_a_strong_repetition_penalty_repeats_nothing(llm):
    repeated = llm.generate(PROMPT, replace(GREEDY, max_tokens=60))[0].outputs[0].token_ids
    assert set(repeated) & set(PROMPT)
    p = replace(GREEDY, max_tokens=60, repetition_penalty=100)
    tokens = llm.generate(PROMPT, p)[0].outputs[0].token_ids
    assert len(set(tokens) - set(PROMPT)) == 60


def test_where_an_answer_ends(llm):
    def end(prompt=PROMPT, **changes):
        p = SamplingParams(temperature=0, **changes)
        output = llm.generate(prompt, p)[0].outputs[0]
        return len(output.token_ids), output.finish_reason, output.stop_reason

    assert end(logit_bias={2: 100}) == (1, "stop", None)
    assert end(logit_bias={2: 100}, ignore_eos=True) == (16, "length", None)
    assert end(logit_bias={2: 100}, min_tokens=5) == (6, "stop", None)
    assert end(logit_bias={9: 100}, stop_token_ids=[9]) == (1, "stop", 9)
    assert end([3] * 250, max_tokens=None, ignore_eos=True) == (6, "length", None)


def test_a_bad_request_harms_no_other(llm):
    expected = llm.generate(PROMPT, GREEDY)[0].outputs[0].token_ids
    stream = llm.stream(PROMPT, GREEDY)
    tokens = next(stream).token_ids
    for prompts, changes, message in [
        ([PROMPT, [3] * 256], {}, "256 tokens, but the context holds 256"),
        ([[]], {}, "the prompt is empty"),
        ([1, 2**40], {}, "the model's are 0 to 300"),
        ([[1.5]], {}, "a list of token ids"),
        (PROMPT, {"logprobs": 302}, "log-probabilities must be from 0 to 301"),
        (PROMPT, {"logit_bias": {3: float("nan")}}, "logit_bias must be from -100 to 100"),
        (PROMPT, {"temperature": -1}, "temperature must be"),
        (PROMPT, {"max_tokens": 0}, "max_tokens must be"),
        (PROMPT, {"stop": "x"}, "need a tokenizer"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            llm.generate(prompts, replace(GREEDY, **changes))
    assert tokens + [token for delta in stream for token in delta.token_ids] == expected
    wait_until_idle(llm)


def test_threads_share_a_model_and_those_that_leave_free_their_pages(engine, work):
    prompts, params, expected = work
    llm = LLM(engine, pages=20, run_ahead=True)

    def client(i):
        if i % 3 == 0:
            stream = llm.stream(PROMPT, replace(GREEDY, max_tokens=200))
            next(stream)
            stream.close()
        return llm.generate(prompts[i], params[i])[0].outputs[0].token_ids

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(client, range(12))) == [r.outputs[0].token_ids for r in expected]
    wait_until_idle(llm)
    llm.close()
    with pytest.raises(kiln.Error, match="closed"):
        llm.generate(PROMPT)


def test_the_cache_is_sized_from_free_memory(engine):
    assert LLM(engine, max_num_seqs=4).status["pages"] == 4 * (256 // 16 + 1)
    with pytest.raises(kiln.Error, match="no room for the cache"):
        LLM(engine, memory_fraction=1e-12)
    with pytest.raises(kiln.Error, match="holds 32 tokens, fewer than one sequence of 100"):
        LLM(engine, pages=2, max_model_len=100)


def test_the_c_example(llm, device, build_dir, tmp_path):
    llm.save(tmp_path / "model.plan")
    arguments = [build_dir / "generate", tmp_path / "model.plan", "12", *map(str, PROMPT)]
    printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    expected = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12))[0].outputs[0]
    assert list(map(int, printed.split())) == expected.token_ids
