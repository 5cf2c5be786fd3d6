"""Choosing tokens, as layers of the plan, so that logits never leave the device.

Every row takes its likeliest token. The dearer stages each work on a list of rows, which is empty
unless a request needs that stage. src/generate/batch.c fills the inputs.
"""

import numpy as np

from ._network import Network, ints

_BLOCK = 256
_ZERO, _ONE = np.float32(0), np.float32(1)


def sizes(vocabulary: int, rows: int) -> dict[str, tuple[int, int, int]]:
    """The least, usual and most of each open size."""
    some, few = min(8, rows), min(64, vocabulary)
    return {
        "drawn_count": (0, some, rows),
        "edit_count": (1, 1, vocabulary),
        "mask_count": (1, 1, rows + 1),
        "cut_count": (0, 1, rows),
        "rank_count": (1, few, vocabulary),
        "scored_count": (0, 1, rows),
        "alternative_count": (1, 1, vocabulary),
    }


def add_sampler(n: Network, logits: str, vocabulary: int) -> None:
    """`choices` picks each row's token from the likeliest ones, followed by the drawn ones."""
    n.scope = "sampler"
    likeliest = n.ArgMax(logits, axis=1, keepdims=0)
    x = n.Gather(logits, n.input("drawn", np.int32, "drawn_count"))
    x = _mask(n, _edit(n, x), vocabulary)
    coldness = n.column(n.input("coldness", np.float32, "drawn_count"))  # 1 / temperature
    weights = n.Exp(n.Mul(n.Sub(x, n.ReduceMax(x, ints(1))), coldness))
    least = n.column(n.Max(n.input("min_p", np.float32, "drawn_count"), _cut(n, weights)))
    weights = n.Where(n.GreaterOrEqual(weights, least), weights, _ZERO)
    tokens = n.Concat(likeliest, _draw(n, weights, vocabulary), axis=0)
    chosen = n.cast(n.Gather(tokens, n.input("choices", np.int32, "row_count")), np.int32)
    n.output("chosen", chosen)
    _score(n, logits, chosen)


def _edit(n: Network, x: str) -> str:
    """Penalties and biases, on the few tokens of each row that have any."""
    shape = "drawn_count", "edit_count"
    tokens = n.input("edit_tokens", np.int32, *shape)
    penalties = n.input("edit_penalties", np.float32, *shape)
    old = n.GatherElements(x, tokens, axis=1)
    new = n.Where(n.Less(old, _ZERO), n.Mul(old, penalties), n.Div(old, penalties))
    new = n.Add(new, n.input("edit_shifts", np.float32, *shape))
    return n.ScatterElements(x, tokens, new, axis=1)


def _mask(n: Network, x: str, vocabulary: int) -> str:
    """A mask has a bit for each token that is allowed."""
    size = -(-vocabulary // 8)
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    masks = n.cast(n.input("masks", np.uint8, "mask_count", size), np.int32)
    shifts = n.Gather(np.where(bits, 0, -np.inf).astype(np.float32), masks)
    shifts = n.Slice(n.reshape(shifts, 0, 8 * size), ints(0), ints(vocabulary), ints(1))
    return n.Add(x, n.Gather(shifts, n.input("mask_of", np.int32, "drawn_count")))


def _cut(n: Network, weights: str) -> str:
    """The least weight that each row's top-k, and then its top-p, lets through."""
    count = n.Shape(n.input("ranks", np.uint8, "rank_count"))  # only its size matters
    rows = n.Gather(weights, n.input("cut", np.int32, "cut_count"))
    top, _ = n.layer("TopK", [rows, count], 2, axis=1)
    ranks = n.cast(n.Range(np.int64(0), n.Squeeze(count, ints(0)), np.int64(1)), np.int32)
    is_within = n.Less(ranks, n.column(n.input("top_k", np.int32, "cut_count")))
    top = n.Where(is_within, top, _ZERO)
    mass = n.Mul(n.ReduceSum(top, ints(1)), n.column(n.input("top_p", np.float32, "cut_count")))
    is_kept = n.And(is_within, n.Less(n.CumSum(top, np.int64(1), exclusive=1), mass))
    least = n.ReduceMin(n.Where(is_kept, top, _ONE), ints(1), keepdims=0)
    none_and_least = n.Concat(np.zeros(1, np.float32), least, axis=0)
    return n.Gather(none_and_least, n.input("cut_of", np.int32, "drawn_count"))


def _pick(n: Network, weights: str, uniform: str) -> str:
    """Inverts each row's distribution. However its sums round, it never takes a weight of 0."""
    running = n.Where(n.Greater(weights, _ZERO), n.CumSum(weights, np.int64(1)), _ZERO)
    is_past = n.Greater(running, n.Mul(n.ReduceMax(running, ints(1)), uniform))
    return n.ArgMax(n.cast(is_past, np.float32), axis=1, keepdims=0)


def _draw(n: Network, weights: str, vocabulary: int) -> str:
    """A block, and then a token in it: one running sum over all would round the rare ones away."""
    count = -(-vocabulary // _BLOCK)
    first, second = n.layer(
        "Split", [n.input("uniforms", np.float32, "drawn_count", 2), ints(1, 1)], 2, axis=1
    )
    padded = n.Pad(weights, ints(0, 0, 0, count * _BLOCK - vocabulary))
    blocks = n.reshape(padded, 0, count, _BLOCK)
    block = _pick(n, n.ReduceSum(blocks, ints(2), keepdims=0), first)
    within = _pick(n, n.GatherND(blocks, n.column(block), batch_dims=1), second)
    return n.Add(n.Mul(block, np.int64(_BLOCK)), within)


def _score(n: Network, logits: str, chosen: str) -> None:
    """A negative target stands for the row's chosen token."""
    rows = n.input("scored", np.int32, "scored_count")
    targets = n.input("targets", np.int32, "scored_count")
    targets = n.Where(n.Less(targets, np.int32(0)), n.Gather(chosen, rows), targets)
    logprobs = n.LogSoftmax(n.Gather(logits, rows), axis=1)
    n.output("logprobs", n.Squeeze(n.GatherElements(logprobs, n.column(targets), axis=1), ints(1)))
    count = n.Shape(n.input("alternatives", np.uint8, "alternative_count"))
    values, tokens = n.layer("TopK", [logprobs, count], 2, axis=1)
    n.output("top_tokens", n.cast(tokens, np.int32))
    n.output("top_logprobs", values)
