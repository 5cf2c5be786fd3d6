"""Runs the scenarios of scenarios.c on the model that subject.h describes."""

import subprocess

import numpy as np
import onnx
import pytest

from graphs import Graph

QUICK = {
    "mistakes_are_named": 1,
    "shapes_come_before_data": 1,
    "addresses_may_move_and_overlap": 1,
    "the_arena_may_be_lent": 1,
    "out_of_memory_is_survived": 1,
    "a_build_can_be_cancelled": 1,
    "measuring_leaves_right_outputs": 1,
    "threads_share_an_engine": 200,
}


@pytest.fixture(scope="module")
def scenario(build_dir, tmp_path_factory):
    g = Graph()
    x = g.input("x", ["n", 16])
    w = (np.arange(256) % 7 - 3).astype(np.float32).reshape(16, 16)
    y = g.MatMul(g.Relu(g.MatMul(g.Relu(g.MatMul(x, w)), w)), w)
    folder = tmp_path_factory.mktemp("subject")
    onnx.save(g.model(y=y), folder / "dense.onnx")
    onnx.save(
        g.model(y=y, where=g.NonZero(g.Greater(g.Gather(x, 0, axis=1), 0.0))), folder / "late.onnx"
    )

    def run(name, device, count, model="late.onnx"):
        command = [build_dir / "api_scenarios", name, folder / model, device, str(count)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
        print(result.stdout)
        assert result.returncode == 0, result.stderr

    return run


@pytest.mark.parametrize("name", QUICK)
def test_scenario(scenario, name, device):
    scenario(name, device, QUICK[name])


def test_a_repeated_run_allocates_nothing(scenario, device):
    scenario("a_repeated_run_allocates_nothing", device, 1)


def test_any_allocation_may_fail(scenario, device):
    scenario("any_allocation_may_fail", device, 1 if device == "cpu" else 13)


def test_every_change_to_one_byte_of_a_plan_and_every_truncation_is_refused(scenario):
    scenario("every_damaged_plan_is_refused", "cpu", 1)


def test_memory_does_not_grow(scenario):
    scenario("memory_does_not_grow", "cpu", 10_000)


@pytest.mark.slow
def test_memory_does_not_grow_in_100_000_runs_and_1000_loads(scenario, device):
    """Free memory is the whole card's, so nothing else may use the GPU meanwhile."""
    scenario("memory_does_not_grow", device, 100_000)
