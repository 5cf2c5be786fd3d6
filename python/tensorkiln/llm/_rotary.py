"""Rotary position embeddings, and the ways in which checkpoints stretch them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._settings import Settings

Frequencies = NDArray[np.float64]


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]  # of each pair of channels, in radians a position
    gain: float


def _llama3(s: Settings, plain: Frequencies, trained: int) -> Frequencies:
    low, high = s.number("low_freq_factor"), s.number("high_freq_factor")
    turns = trained * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= high)
    return np.asarray(plain * (kept + (1 - kept) / s.number("factor")))


def _yarn(
    s: Settings, plain: Frequencies, trained: int, factor: float, theta: float
) -> tuple[Frequencies, float]:
    def pair_that_turns(turns: float) -> float:
        return len(plain) * math.log(trained / (turns * 2 * math.pi)) / math.log(theta)

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    low, high = (
        pair_that_turns(s.number("beta_fast", 32)),
        pair_that_turns(s.number("beta_slow", 1)),
    )
    if s.take("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    weights = s.number("mscale", 0), s.number("mscale_all_dim", 0)
    s.take("finetuned")
    usual_gain = gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)
    return plain * (1 - stretched + stretched / factor), s.number("attention_factor", usual_gain)


def _divisors(s: Settings, key: str, pairs: int) -> Frequencies:
    divisors: Any = s.take(key)
    if not isinstance(divisors, list) or len(divisors) != pairs:
        s.refuse(key, f"it must list {pairs} numbers")
    return np.array(divisors, np.float64)


def kind_of(s: Settings) -> str:
    older = s.take("type", "default")
    return str(s.take("rope_type", older))


def read_rotation(s: Settings, head_size: int, longest: int, context: int) -> Rotation:
    """`longest` is the config's max_position_embeddings; `context` is the plan's."""
    pairs = int(head_size * s.number("partial_rotary_factor", 1)) // 2
    if not 0 < 2 * pairs <= head_size:
        s.refuse("partial_rotary_factor", "it must leave some of a head, and no more than all")
    theta, gain = s.number("rope_theta"), 1.0
    frequencies = theta ** (-np.arange(pairs) / pairs)
    trained = s.count("original_max_position_embeddings", longest)
    match kind_of(s):
        case "default":
            pass
        case "dynamic":  # it changes nothing up to `longest`, which no plan passes
            s.take("factor")
        case "linear":
            frequencies = frequencies / s.number("factor")
        case "llama3":
            frequencies = _llama3(s, frequencies, trained)
        case "divided":  # GGUF's form of llama3
            frequencies = frequencies / _divisors(s, "divisors", pairs)
        case "yarn":
            factor = s.number("factor", longest / trained)
            frequencies, gain = _yarn(s, frequencies, trained, factor, theta)
        case "longrope" | "su":
            short, long = (_divisors(s, key, pairs) for key in ("short_factor", "long_factor"))
            frequencies = frequencies / (long if context > trained else short)
            stretch = math.log(max(s.number("factor", longest / trained), 1))
            gain = s.number("attention_factor", math.sqrt(1 + stretch / math.log(trained)))
        case other:
            s.refuse(
                "rope_type", f'"{other}" is not default, linear, dynamic, llama3, yarn or longrope'
            )
    s.refuse_the_rest()
    return Rotation(tuple(frequencies), gain)
