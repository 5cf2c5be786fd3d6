"""Plans with 2:4 weights, which hold them once, as the model has them."""

import numpy as np

import tensorkiln as kiln
import tensorkiln.trt as trt
from graphs import Graph, onnxruntime_outputs, random, relative_error, two_of_four
from plans.plan_file import Graph as PortableGraph
from plans.plan_file import Target, split


def layer():
    g = Graph()
    weights = two_of_four(random(768, 1536), 0)
    return g.model(
        y=g.Relu(g.MatMul(g.input("x", [1024, 768], np.float16), np.float16(weights / 20)))
    )


def test_a_sparse_target_follows_the_format_and_the_plan_runs_elsewhere(nvrtc):
    options = {"device": "cpu", "target": "sm_90", "optimization_level": 0}
    plans = [kiln.build(layer(), sparsity=m, **options).to_bytes() for m in ("enable", "disable")]
    for plan, version, family in zip(plans, (3, 2), ("sparse", "wgmma"), strict=True):
        graph, _, own_weights, target, *_ = split(plan)
        assert (target.version, own_weights.data) == (version, b"")
        assert Target(target, PortableGraph(graph)).choices[0][0][0].startswith(family)
    inputs = {"x": random(1024, 768, dtype=np.float16)}
    outputs = kiln.load(plans[0], device="cpu", optimization_level=0).run(inputs)
    assert relative_error(outputs["y"], onnxruntime_outputs(layer(), inputs)["y"]) < 1e-3


def test_tensorrts_flag_is_kept_in_the_plan():
    for is_set in (True, False):
        builder = trt.Builder(trt.Logger())
        network, config = builder.create_network(), builder.create_builder_config()
        x = network.add_input("x", trt.float32, (1, 4))
        network.mark_output(network.add_unary(x, trt.UnaryOperation.ABS).get_output(0))
        if is_set:
            config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
        plan = bytes(builder.build_serialized_network(network, config))
        assert any(section.kind == b"SPRS" for section in split(plan)) == is_set
