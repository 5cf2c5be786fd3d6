"""A decoder as a network: one step over the tokens of many sequences, laid end to end."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ._checkpoint import Checkpoint
from ._families import Architecture
from ._matrices import Array, Matrix, Packed, quantize, stack
from ._network import Network, ints
from ._rotary import Rotation
from ._sampler import add_sampler

# The projection onto the vocabulary is the most delicate, so it keeps more bits.
_HEAD_QUANTIZATION = {"int4": "int8", "int8": "int8"}


class Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        dtype: np.dtype[Any],
        quantization: str | None,
        rounding_codes: Collection[str],
        page_tokens: int,
    ) -> None:
        self.n, self._checkpoint, self._a, self._dtype = Network(), checkpoint, architecture, dtype
        self._quantization, self._page_tokens = quantization, page_tokens
        self._rounding_codes = rounding_codes  # beside which an input may be rounded to 8 bits
        self._tables = functools.cache(self._rotation_tables)

    def describe(self, progress: Callable[[str, int, int], object]) -> Network:
        n, a, checkpoint = self.n, self._a, self._checkpoint
        n.scope = "model"
        head_method = _HEAD_QUANTIZATION.get(self._quantization or "")
        shape = a.vocabulary, a.width
        table = self._matrix("model.embed_tokens", shape, head_method)
        head = table_operands = self._operands(table)
        x = self._embed(self._tokens(), table, table_operands)
        n.input("positions", np.int32, "token_count")
        ends = n.input("ends", np.int32, "sequence_count")
        sequences = [
            n.Concat(np.zeros(1, np.int32), ends, axis=0),
            n.input("lengths", np.int32, "sequence_count"),
            n.input("pages", np.int32, "sequence_count", "table_width"),
        ]
        for index in range(len(a.layers)):
            progress("reading weights", index, len(a.layers))
            x = self._layer(x, index, sequences)
        progress("reading weights", len(a.layers), len(a.layers))

        n.scope = "lm_head"
        x = self._norm(n.Gather(x, n.input("rows", np.int32, "row_count")), "model.norm", a.width)
        if a.ties_embedding:
            checkpoint.unread.discard("lm_head.weight")
        else:
            table = self._matrix("lm_head", shape, head_method)
            head = self._operands(table)
        logits = self._add_bias(self._product(x, table, head), "lm_head", a.vocabulary)
        logits = n.cast(logits, np.float32)
        if a.logit_cap:
            cap = np.float32(a.logit_cap)
            logits = n.Mul(n.Tanh(n.Div(logits, cap)), cap)
        add_sampler(n, logits, a.vocabulary)
        if checkpoint.unread:
            raise checkpoint.damaged(f'its config leaves no place for "{min(checkpoint.unread)}"')
        return n

    def _tokens(self) -> str:
        """-1 - r stands for the token that the step before chose in its row r."""
        n, zero = self.n, np.int32(0)
        tokens = n.input("tokens", np.int32, "token_count")
        rows = n.Max(n.Sub(np.int32(-1), tokens), zero)
        previous = n.Gather(n.input("previous", np.int32, "previous_count"), rows)
        return n.Where(n.Less(tokens, zero), previous, tokens)

    def _embed(self, tokens: str, table: Matrix, operands: list[str]) -> str:
        n, a = self.n, self._a
        if not isinstance(table, Packed):
            x = n.Gather(operands[0], tokens)
        elif table.code == "e4m3" or table.order is not None:
            x = n.Gather(table.expand().astype(self._dtype), tokens)
        else:
            x = n.cast(self._expand_rows(tokens, table, operands), self._dtype)
        if a.family.scales_embedding:
            x = n.Mul(x, np.array(a.width**0.5, self._dtype))
        return x

    def _expand_rows(self, tokens: str, table: Packed, operands: list[str]) -> str:
        n, real = self.n, np.float32

        def per_block(operand: str, is_shared: bool) -> str:
            rows = operand if is_shared else n.Gather(operand, tokens)
            return n.Unsqueeze(n.cast(rows, real), ints(2))

        x = n.Unsqueeze(n.cast(n.Gather(operands[0], tokens), real), ints(2))
        if table.code == "uint4":
            high = n.Floor(n.Mul(x, real(1 / 16)))
            x = n.Concat(n.Sub(x, n.Mul(high, real(16))), high, axis=2)
        elif table.code == "int8":
            x = n.Where(n.Less(x, real(128)), x, n.Sub(x, real(256)))
        x = n.reshape(x, 0, table.scales.shape[1], table.block)
        if table.zeros is not None:
            x = n.Sub(x, per_block(operands[2], table.has_one_zero))
        return n.reshape(n.Mul(x, per_block(operands[1], False)), 0, table.shape[1])

    def _layer(self, x: str, index: int, sequences: list[str]) -> str:
        n, a = self.n, self._a
        layer = n.scope = f"model.layers.{index}"
        y = self._attention(self._norm(x, f"{layer}.input_layernorm", a.width), index, sequences)
        before_mlp = f"{layer}.post_attention_layernorm"
        if a.family.norms_outputs:
            y, before_mlp = self._norm(y, before_mlp, a.width), f"{layer}.pre_feedforward_layernorm"
        x = n.Add(x, y)
        y = self._mlp(self._norm(x, before_mlp, a.width), index)
        if a.family.norms_outputs:
            y = self._norm(y, f"{layer}.post_feedforward_layernorm", a.width)
        return n.Add(x, y)

    def _attention(self, x: str, index: int, sequences: list[str]) -> str:
        n, a = self.n, self._a
        layer, (window, rotation) = f"model.layers.{index}.self_attn", a.layers[index]
        heads = a.heads, a.key_heads, a.key_heads
        q, k, v = (
            n.reshape(part, 0, count, a.head_size)
            for part, count in zip(self._qkv(x, layer, heads), heads, strict=True)
        )
        if a.family.norms_heads:
            q = self._norm(q, f"{layer}.q_norm", a.head_size)
            k = self._norm(k, f"{layer}.k_norm", a.head_size)
        q, k = self._rotate(q, a.heads, rotation), self._rotate(k, a.key_heads, rotation)
        page = a.key_heads, self._page_tokens, a.head_size
        cache = [
            n.input(f"cache.{index}.{part}", self._dtype, "page_count", *page)
            for part in ("keys", "values")
        ]
        y, *written = n.layer(
            "kiln.PagedAttention",
            [q, k, v, *cache, *sequences],
            [f"{layer}:0", *(f"next.{name}" for name in cache)],
            scale=float(a.score_scale),
            softcap=a.score_cap,
            window=window,
        )
        for name in written:
            n.output(name, name)
        width = a.heads * a.head_size
        return self._linear(n.reshape(y, 0, width), f"{layer}.o_proj", (a.width, width))

    def _qkv(self, x: str, layer: str, heads: tuple[int, ...]) -> list[str]:
        """As one product where it can be, which reads its input once and fills more of a GPU."""
        n, a = self.n, self._a
        sizes = [count * a.head_size for count in heads]
        if a.family.joins_projections:
            y = self._linear(x, f"{layer}.qkv_proj", (sum(sizes), a.width))
            return n.layer("Split", [y, ints(*sizes)], 3, axis=1)
        parts = dict(zip((f"{layer}.{part}_proj" for part in "qkv"), sizes, strict=True))
        matrices = [
            self._matrix(p, (size, a.width), self._quantization) for p, size in parts.items()
        ]
        if (joined := stack(matrices)) is None:
            return [
                self._add_bias(self._product(x, w), part, size)
                for w, (part, size) in zip(matrices, parts.items(), strict=True)
            ]
        y = self._product(x, joined)
        if any(self._checkpoint.has(f"{part}.bias") for part in parts):
            y = n.Add(y, np.concatenate([self._vector(f"{p}.bias", s) for p, s in parts.items()]))
        return n.layer("Split", [y, ints(*sizes)], 3, axis=1)

    def _rotation_tables(self, rotation: Rotation) -> list[str]:
        n = self.n
        positions = n.column(n.cast("positions", np.float32))
        angles = n.Mul(positions, np.array(rotation.frequencies, np.float32))
        tables = (n.Mul(wave, np.float32(rotation.gain)) for wave in (n.Cos(angles), n.Sin(angles)))
        return [n.Unsqueeze(n.cast(table, self._dtype), ints(0)) for table in tables]

    def _rotate(self, x: str, heads: int, rotation: Rotation) -> str:
        n, size = self.n, self._a.head_size
        y = n.RotaryEmbedding(
            n.Unsqueeze(n.reshape(x, 0, heads * size), ints(0)),
            *self._tables(rotation),
            num_heads=heads,
            rotary_embedding_dim=2 * len(rotation.frequencies),
        )
        return n.reshape(n.Squeeze(y, ints(0)), 0, heads, size)

    def _mlp(self, x: str, index: int) -> str:
        n, a, layer = self.n, self._a, f"model.layers.{index}.mlp"
        if a.family.joins_projections:
            shape = 2 * a.mlp_width, a.width
            both = self._matrix(f"{layer}.gate_up_proj", shape, self._quantization)
            gate, up = (self._product(x, w) for w in (both[: a.mlp_width], both[a.mlp_width :]))
        else:
            shape = a.mlp_width, a.width
            gate, up = (self._linear(x, f"{layer}.{part}_proj", shape) for part in ("gate", "up"))
        if a.activation in ("silu", "swish"):
            gate = n.Swish(gate)
        else:
            gate = n.Gelu(gate, approximate="none" if a.activation == "gelu" else "tanh")
        # The first and last layers meet the largest activations here.
        is_delicate = min(index, len(a.layers) - 1 - index) < len(a.layers) // 8
        method = "int8" if is_delicate and self._quantization == "int4" else self._quantization
        down = self._matrix(f"{layer}.down_proj", (a.width, a.mlp_width), method)
        return self._add_bias(self._product(n.Mul(gate, up), down), f"{layer}.down_proj", a.width)

    def _norm(self, x: str, layer: str, size: int) -> str:
        offset = 0 if self._checkpoint.has_offset_norms else self._a.family.norm_offset
        weights = self._vector(f"{layer}.weight", size, offset)
        return self.n.RMSNormalization(x, weights, epsilon=self._a.epsilon)

    def _linear(self, x: str, layer: str, shape: tuple[int, int]) -> str:
        w = self._matrix(layer, shape, self._quantization)
        return self._add_bias(self._product(x, w), layer, shape[0])

    def _add_bias(self, x: str, layer: str, size: int) -> str:
        name = f"{layer}.bias"
        return self.n.Add(x, self._vector(name, size)) if self._checkpoint.has(name) else x

    def _operands(self, w: Matrix) -> list[str]:
        parts = (w.codes, w.scales, w.zeros) if isinstance(w, Packed) else (w,)
        return [self.n.constant(part) for part in parts if part is not None]

    def _product(self, x: str, w: Matrix, operands: list[str] | None = None) -> str:
        n, operands = self.n, operands or self._operands(w)
        if not isinstance(w, Packed):
            return n.Gemm(x, *operands, transB=1)
        if w.order is not None:
            x = n.Gather(x, w.order, axis=1)
        level = 4 if w.code in self._rounding_codes else 0  # as MatMulNBits has it
        form = {"code": w.code, "block": w.block, "accuracy_level": level}
        return n.layer("kiln.PackedMatMul", [x, *operands], 1, **form)[0]

    def _check_shape(self, name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if shape != wanted:
            raise self._checkpoint.damaged(f'"{name}" is {shape}, but the config asks for {wanted}')

    def _vector(self, name: str, size: int, offset: float = 0) -> Array:
        vector = self._checkpoint.tensor(name)
        self._check_shape(name, vector.shape, (size,))
        return (vector.astype(np.float32) + offset).astype(self._dtype)

    def _matrix(self, layer: str, shape: tuple[int, int], method: str | None) -> Matrix:
        """What the checkpoint has quantised already is not rounded again."""
        w = self._checkpoint.matrix(layer)
        self._check_shape(layer, w.shape, shape)
        if isinstance(w, Packed):
            w = w if w.has_kernels else w.expand()
        elif method:
            w = quantize(w, method)
        return w if isinstance(w, Packed) else w.astype(self._dtype, copy=False)
