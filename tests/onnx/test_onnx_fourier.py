"""DFT and STFT against NumPy."""

import numpy as np
import pytest

import tensorkiln as kiln
from graphs import Graph, random, relative_error


def as_complex(x):
    x = x.astype(np.float64)
    return x[..., 0] + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def as_parts(z):
    return np.stack([z.real, z.imag], -1)


def transforms(shape, dtype=np.float32, length=None):
    g = Graph(20)
    x, real = g.input("x", [*shape, 2], dtype), g.input("real", [*shape, 1], dtype)
    return g.model(
        forward=g.DFT(x, length),
        inverse=g.DFT(x, length, inverse=1),
        half=g.DFT(real, length, onesided=1),
        real_inverse=g.DFT(real, length, inverse=1),
        to_real=g.DFT(x, length, inverse=1, onesided=1),
    )


def assert_transforms(engine, shape, error, dtype=np.float32, length=None):
    inputs = {"x": random(*shape, 2, dtype=dtype), "real": random(*shape, 1, dtype=dtype)}
    z, real = as_complex(inputs["x"]), as_complex(inputs["real"])
    expected = {
        "forward": as_parts(np.fft.fft(z, length)),
        "inverse": as_parts(np.fft.ifft(z, length)),
        "half": as_parts(np.fft.rfft(real, length)),
        "real_inverse": as_parts(np.fft.ifft(real, length)),
        "to_real": np.fft.irfft(z, length)[..., None],
    }
    for name, y in engine.run(inputs).items():
        assert y.dtype == dtype
        assert relative_error(y, expected[name]) < error, (name, shape)


@pytest.mark.parametrize(
    "shape", [(1, 2), (3, 7), (21, 30), (2, 61), (5, 67), (18, 400), (1, 2048), (1, 4099)], ids=str
)
def test_fixed_lengths(device, shape):
    engine = kiln.build(transforms(shape), device=device, optimization_level=0)
    assert_transforms(engine, shape, 3e-6)


def test_open_lengths(device):
    engine = kiln.build(transforms(["rows", "points"]), device=device, optimization_level=0)
    for shape in [(2, 2), (7, 3), (1, 8), (3, 9), (2, 97), (1, 4096), (1, 5003)]:
        assert_transforms(engine, shape, 3e-6)


@pytest.mark.parametrize("length", [1, 6, 13, 71])
def test_a_given_length_crops_or_pads(device, length):
    engine = kiln.build(transforms([2, "n"], length=length), device=device, optimization_level=0)
    for points in (1, 10, 80):
        assert_transforms(engine, (2, points), 3e-6, length=length)


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-14), (np.float16, 5e-4)])
@pytest.mark.parametrize("points", [60, 67])
def test_other_types(device, dtype, error, points):
    engine = kiln.build(transforms((3, points), dtype), device=device, optimization_level=0)
    assert_transforms(engine, (3, points), error, dtype)


def test_a_constant_is_transformed_by_the_reference():
    g = Graph(20)
    x = random(2, 90, 2)
    y = kiln.build(g.model(y=g.Add(g.DFT(x), g.input("z", []))), device="cpu")
    actual = y.run({"z": np.float32(0)})["y"]
    assert relative_error(actual, as_parts(np.fft.fft(as_complex(x)))) < 1e-7


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("frame", [400, 101])
def test_spectrograms_are_accurate_at_any_precision(device, precision, frame):
    """A product reads the spectrum, which is what invites narrowing."""
    g = Graph()
    window = np.hanning(frame).astype(np.float32)
    spectrum = g.STFT(g.input("x", [2, "samples", 1]), 160, window)
    bands = g.MatMul(g.ReduceL2(spectrum, axes=[3], keepdims=0), random(frame // 2 + 1, 8))
    model = g.model(spectrum=spectrum, bands=bands)
    engine = kiln.build(model, device=device, precision=precision, optimization_level=0)
    engine = kiln.load(engine.to_bytes(), device=device)
    x = random(2, 1500, 1)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), frame, 1)[:, ::160]
    expected = as_parts(np.fft.rfft(frames * window))
    assert relative_error(engine.run({"x": x})["spectrum"], expected) < 3e-6


def test_a_minute_of_audio_needs_no_matrix():
    g = Graph(20)
    engine = kiln.build(g.model(y=g.DFT(g.input("x", [1, 960_000, 1]), onesided=1)), device="cpu")
    x = random(1, 960_000, 1)
    assert len(engine.to_bytes()) < x.nbytes
    assert relative_error(engine.run({"x": x})["y"], as_parts(np.fft.rfft(as_complex(x)))) < 3e-6
