"""A case is a model, the feeds to run through one plan of it, and how to build that plan."""

import dataclasses
import functools
import json

import layer_recipes  # noqa: F401
import low_bit_recipes  # noqa: F401
import movement_recipes  # noqa: F401
import numpy as np
import onnx
import pointwise_recipes
import vendor_recipes  # noqa: F401
from growth import Grower, all_nodes
from onnx import helper
from oracle import Session, make_model
from recipe_book import RECIPES

OPSETS = [8, 9, 9, 10, 11, 12, 13, 13, 14, 16, 17, 17, 18, 18, 19, 20, 21, 22, 23, 24, 24, 26, 26]


@dataclasses.dataclass
class Case:
    model: onnx.ModelProto
    feeds: list
    with_ranges: bool = False  # else Kiln guesses the usual sizes, and knows no bounds
    reloaded: bool = False
    threads: int = 1
    tuned: bool = False  # on the CPU; a GPU would spend its time compiling

    def shapes(self):
        """For each input, a range that just holds the feeds."""
        ranges = {}
        for name in self.feeds[0] if self.with_ranges else ():
            shapes = np.array([feed[name].shape for feed in self.feeds], np.int64)
            if shapes.size:
                ranges[name] = [each.tolist() for each in (shapes.min(0), shapes[0], shapes.max(0))]
        return ranges or None

    def operators(self):
        nodes = all_nodes(self.model.graph.node)
        return [f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes]

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "model.onnx")
        for run, feed in enumerate(self.feeds):
            np.savez(folder / f"run{run}.npz", **feed)
        settings = {k: v for k, v in vars(self).items() if k not in ("model", "feeds")}
        (folder / "case.json").write_text(json.dumps(settings | {"runs": len(self.feeds)}))

    @classmethod
    def load(cls, folder):
        settings = json.loads((folder / "case.json").read_text())
        feeds = [dict(np.load(folder / f"run{run}.npz")) for run in range(settings.pop("runs"))]
        return cls(onnx.load(folder / "model.onnx"), feeds, **settings)


@functools.cache
def _known_opsets():
    node = helper.make_node("Constant", [], ["y"], value_int=1)
    graph = helper.make_graph([node], "probe", [], [helper.make_empty_tensor_value_info("y")])
    return [n for n in OPSETS if n < 23 or not Session(make_model(graph, n)).refusal]


@np.errstate(all="ignore")
def random_case(seed):
    g = Grower(seed, sorted(RECIPES, key=lambda recipe: recipe.__name__), _known_opsets())
    if g.chance(0.5):  # swarm testing: a few recipes meet each other far more often than all do
        g.recipes = g.random.sample(g.recipes, g.between(3, 10))
    g.pool.append(g.fresh(g.any_sizes(g.choice([1, 2, 2, 3, 3, 4, 4, 4, 4, 5]))))
    g.grow(g.between(2, 20 if g.chance(0.1) else 8))
    while not g.nodes:
        g.recipes = [pointwise_recipes.exact]
        g.grow(1)
    model, feeds = g.model()
    # With no range, an open size that a window or a Reshape depends on may not be 0.
    is_empty = any(not x.size for feed in feeds for x in feed.values())
    with_ranges = is_empty or g.chance(0.4)
    tuned = with_ranges and g.chance(0.1)
    return Case(model, feeds, with_ranges, g.chance(0.2), g.choice([1, 1, 1, 3]), tuned)
