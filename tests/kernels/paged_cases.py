"""Attention over a paged cache: models, awkward inputs, and what NumPy makes of them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from graphs import Graph

E4M3 = ml_dtypes.float8_e4m3fn


@dataclass
class Layer:
    """With `slots` None, each sequence has one page of an open size, as a contiguous cache has."""

    heads: int = 8
    key_heads: int = 2
    size: int = 64
    slots: int | None = 64
    dtype: type = np.float16
    fp8: bool = False
    window: int = 0
    cap: float = 0.0
    scale: float = 0.25
    rotates: bool = False

    @property
    def cache_dtype(self):
        return E4M3 if self.fp8 else self.dtype

    @property
    def cache_scale(self):
        return 0.125 if self.fp8 else 1.0

    def model(self, inputs=None):
        """With `inputs` every size is fixed at theirs."""
        g = Graph(21)
        pool = ["pages", self.key_heads, self.slots or "slots", self.size]
        ports = {
            "q": (["tokens", self.heads, self.size], self.dtype),
            "k": (["tokens", self.key_heads, self.size], self.dtype),
            "v": (["tokens", self.key_heads, self.size], self.dtype),
            "keys": (pool, self.cache_dtype),
            "values": (pool, self.cache_dtype),
            "starts": (["starts"], np.int32),
            "lengths": (["sequences"], np.int32),
            "table": (["sequences", "width" if self.slots else 1], np.int32),
        }
        q, k, *rest = (
            g.input(name, inputs[name].shape if inputs else shape, dtype)
            for name, (shape, dtype) in ports.items()
        )
        if self.rotates:
            shape = inputs["signs"].shape if inputs else ["tokens", 1, self.size]
            signs = g.input("signs", shape, self.dtype)
            halves = (g.Split(x, axis=2, num_outputs=2, outputs=2) for x in (q, k))
            q, k = (g.Mul(g.Concat(b, a, axis=2), signs) for a, b in halves)
        options = {"scale": self.scale, "softcap": self.cap, "cache_scale": self.cache_scale}
        y, keys, values = g.PagedAttention(
            q, k, *rest, domain="kiln", outputs=3, window=self.window, **options
        )
        return g.model(y=y, new_keys=keys, new_values=values)

    def case(self, sequences, padding=0):
        """Inputs and outputs for sequences of (past, new) tokens. Pages are shuffled, and the whole
        pages that sequences have in their past are shared. Slots that nobody may read hold NaN."""
        rng = np.random.default_rng(len(sequences))
        longest = max(past + new for past, new in sequences)
        slots = self.slots or longest + 3
        width, tokens = -(-longest // slots), sum(new for _, new in sequences) + padding
        order = rng.permutation((len(sequences) + 1) * width).astype(np.int32)
        table = order.reshape(-1, width)[1:].copy()

        def normal(*shape):
            return rng.standard_normal((*shape, self.size), np.float32).astype(self.dtype)

        def stored(x):
            return (x.astype(np.float32) / self.cache_scale).astype(self.cache_dtype)

        given = {"q": normal(tokens, self.heads)}
        given |= {name: normal(tokens, self.key_heads) for name in "kv"}
        q, k, v = given.values()
        if self.rotates:
            given["signs"] = np.sign(normal(tokens, 1))
            q, k = (np.roll(x, self.size // 2, 2) * given["signs"] for x in (q, k))
        history = stored(normal(2, longest, self.key_heads))
        before = np.full((2, len(order), self.key_heads, slots, self.size), np.nan, history.dtype)
        starts = np.cumsum([0] + [new for _, new in sequences], dtype=np.int32)
        y, written = np.zeros(q.shape), []
        for row, first, (past, new) in zip(table, starts, sequences, strict=False):
            begin = max(past - self.window + 1, 0) if self.window else 0
            row[: past // slots] = order[: past // slots]
            row[: begin // slots] = row[-(-(past + new) // slots) :] = -1
            old, fresh = np.arange(begin, past), np.arange(past, past + new)
            added = stored(np.stack([k, v])[:, first : first + new])
            before[:, row[old // slots], :, old % slots] = history[:, old].swapaxes(0, 1)
            written.append((row[fresh // slots], fresh % slots, added.swapaxes(0, 1)))
            seen = np.concatenate([history[:, :past], added], 1).astype(np.float64)
            if new:
                y[first : first + new] = self.attend(q[first : first + new], *seen, past)
        after = before.copy()
        for pages, places, added in written:
            after[:, pages, :, places] = added
        lengths = np.array([past + new for past, new in sequences], np.int32)
        given |= {"keys": before[0], "values": before[1], "starts": starts, "lengths": lengths}
        return given | {"table": table}, {"y": y, "new_keys": after[0], "new_values": after[1]}

    def attend(self, q, keys, values, past):
        keys, values = (
            np.repeat(x, self.heads // self.key_heads, 1).swapaxes(0, 1) * self.cache_scale
            for x in (keys, values)
        )
        scores = q.astype(np.float64).swapaxes(0, 1) @ keys.swapaxes(1, 2) * self.scale
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        age = past + np.arange(len(q))[:, None] - np.arange(keys.shape[1])
        scores[:, (age < 0) | (age >= (self.window or np.inf))] = -np.inf
        weights = np.exp(scores - scores.max(2, keepdims=True))
        return (weights / weights.sum(2, keepdims=True) @ values).swapaxes(0, 1)
