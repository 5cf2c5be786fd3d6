"""Reading ONNX files: how they are put together, and what is said of bad ones."""

import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as kiln
from graphs import Graph, check, random


def product():
    g = Graph()
    return g.model(y=g.MatMul(g.input("x", [2, 32]), random(32, 16)))


def assert_is_the_product(model):
    y = kiln.build(model, device="cpu").run({"x": random(2, 32)})["y"]
    np.testing.assert_allclose(y, random(2, 32) @ random(32, 16), atol=1e-5)


def save_with_weights_at(path, location):
    """Returns the bytes that belong at `location`."""
    model = product()
    weight = model.graph.initializer[0]
    data = weight.raw_data
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return data


def test_every_unsupported_node_is_in_one_message():
    g = Graph(18)
    x = g.node("Warp", g.input("x", [4]), name="first", domain="acme")
    x = g.node("Warp", g.StringNormalizer(g.Relu(x), name="words"), name="second", domain="acme")
    g.node("Unused", x, domain="acme")
    with pytest.raises(kiln.Error) as raised:
        kiln.build(g.model(y=x), device="cpu")
    message = str(raised.value)
    assert 'acme.Warp (opset 1): "first", "second"' in message
    assert 'StringNormalizer (opset 18): "words"' in message
    assert "plugin" in message
    assert "Unused" not in message


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n\n<!DOCTYPE html>\n<html>", "web page"),
        (b"<!-- sign in -->\n<html>", "web page"),
        *((pickle.dumps({}, protocol), "PyTorch checkpoint") for protocol in range(2, 6)),
        (b"", "empty"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, named):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(kiln.Error, match=f"model.onnx.*{named}"):
        kiln.build(tmp_path / "model.onnx", device="cpu")


def test_a_zipped_checkpoint_and_a_plan_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(kiln.Error, match=r"PyTorch checkpoint.*torch\.onnx\.export"):
        kiln.build(tmp_path / "model.pt", device="cpu")
    with pytest.raises(kiln.Error, match="a plan, not a model"):
        kiln.build(kiln.build(product(), device="cpu").to_bytes(), device="cpu")


def test_every_truncation_is_refused():
    g = Graph()
    data = g.model(y=g.Add(g.input("x", [2]), [1.0, 2.0])).SerializeToString()
    for size in range(len(data)):
        with pytest.raises(kiln.Error):
            kiln.build(data[:size], device="cpu")


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_stays_in_the_folder(tmp_path, way):
    location = {"parent": "../w.bin", "absolute": str(tmp_path / "w.bin"), "link": "w.bin"}[way]
    (tmp_path / "w.bin").write_bytes(save_with_weights_at(tmp_path / "sub/model.onnx", location))
    (tmp_path / "sub/w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(kiln.Error, match="outside the model's folder"):
        kiln.build(tmp_path / "sub/model.onnx", device="cpu")


def test_the_links_of_a_hugging_face_cache_work(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/2").write_bytes(save_with_weights_at(tmp_path / "blobs/1", "model.data"))
    snapshot = tmp_path / "snapshots/é b"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "model.data").symlink_to("../../blobs/2")
    assert_is_the_product(snapshot / "model.onnx")


def hub_snapshot(cache, model_blob, data_blob, repository="models--a--b"):
    """Each file is a link to a blob of the repository, which may be a link to a shared one."""
    snapshot, own = cache / repository / "snapshots/0123/onnx", cache / repository / "blobs"
    own.mkdir(parents=True)
    (snapshot / "w.bin").write_bytes(save_with_weights_at(snapshot / "model.onnx", "w.bin"))
    for name, blob in ("model.onnx", cache / model_blob), ("w.bin", cache / data_blob):
        blob.parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).rename(blob)
        if blob.parent != own:
            (own / blob.name).symlink_to(blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("model", ["blobs/a1/a1a1", "models--a--b/blobs/a1a1"])
@pytest.mark.parametrize("data", ["blobs/b2/b2b2", "models--a--b/blobs/b2b2"])
def test_a_hugging_face_cache_may_share_its_blobs(tmp_path, model, data):
    assert_is_the_product(hub_snapshot(tmp_path, model, data))


@pytest.mark.parametrize(
    ("data", "repository"),
    [
        ("token", "models--a--b"),
        ("blobs/b2/token", "models--a--b"),
        ("blobs/b2b2", "models--a--b"),
        ("../blobs/b2/b2b2", "models--a--b"),
        ("models--c--d/blobs/b2b2", "models--a--b"),
        ("blobs/b2/b2b2", "downloads"),
    ],
)
def test_a_snapshot_reaches_only_blobs(tmp_path, data, repository):
    model = hub_snapshot(tmp_path / "hub--cache", "blobs/a1/a1a1", data, repository)
    with pytest.raises(kiln.Error, match="outside the model's folder"):
        kiln.build(model, device="cpu")


def test_missing_and_short_weights_are_named(tmp_path):
    data = save_with_weights_at(tmp_path / "model.onnx", "w.bin")
    with pytest.raises(kiln.Error, match=r"w\.bin is missing"):
        kiln.build(tmp_path / "model.onnx", device="cpu")
    (tmp_path / "w.bin").write_bytes(data[:-1])
    with pytest.raises(kiln.Error, match=r'w\.bin" is cut off'):
        kiln.build(tmp_path / "model.onnx", device="cpu")


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]
)
def test_weights_in_typed_fields(dtype):
    values = np.array([0, 1, -3, 2**62 + 1 if "64" in dtype else 100]).astype(dtype)
    g = Graph()
    g.constants.append(
        helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), [4], values)
    )
    y = kiln.build(g.model(y="w"), device="cpu").run({})["y"]
    np.testing.assert_array_equal(y, values, strict=True)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    g = Graph()
    values = numpy_helper.from_array(np.array([7, 9], np.float32))
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    y = kiln.build(g.model(y=g.Constant(sparse_value=sparse)), device="cpu").run({})["y"]
    assert y.tolist() == [[0, 7, 0], [0, 0, 9]]


def test_nodes_in_any_order_but_no_cycle():
    model = product()
    model.graph.node.reverse()
    assert_is_the_product(model)
    model.graph.node[1].input[0] = "y"
    with pytest.raises(kiln.Error, match="depends on itself"):
        kiln.build(model, device="cpu")


FUNCTIONS = """
<ir_version: 10, opset_import: ["": 18, "own": 1]>
main (float[n, 3] x) => (float[n, 3] y) {
    a = own.Twice<slope = 0.5>(x)
    y = own.Leak(a)
}
<domain: "own", opset_import: ["": 18, "own": 1]>
Twice<slope>(x) => (y) {
    a = own.Leak<slope: float = @slope>(x)
    y = Add(a, a)
}
<domain: "own", opset_import: ["": 18]>
Leak<slope: float = 0.25>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
"""


def test_functions_with_attributes_and_defaults():
    check(onnx.parser.parse_model(FUNCTIONS), {"x": random(4, 3)})


def test_a_function_that_calls_itself_is_refused():
    model = onnx.parser.parse_model(FUNCTIONS.replace("own.Leak<", "own.Twice<"))
    with pytest.raises(kiln.Error, match="nest deeper than the limit"):
        kiln.build(model, device="cpu")


def test_metadata_reaches_the_plan():
    model = product()
    helper.set_model_props(model, {"names": "{0: 'café'}"})
    plan = kiln.build(model, device="cpu").to_bytes()
    assert kiln.load(plan, device="cpu").describe()["metadata"] == {"names": "{0: 'café'}"}
