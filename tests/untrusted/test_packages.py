"""bioimage.io packages that ask for more than they should."""

import copy
import functools
import random

import numpy as np
import onnx
import pytest
from exchange.foreign_packages import as_npy, same_objects, tiles, torch_em_files, write_zip
from onnx import TensorProto, helper, numpy_helper
from untrusted.mutations import mutate_bytes, mutate_values, opens_or_is_refused, seeds

import affseg
from affseg.errors import InputError
from affseg.network.exchange import onnx_graphs
from affseg.network.exchange.package import NeedsTrust

LABELS = tiles(gap=18)
FILES = functools.cache(lambda: torch_em_files("onnx"))


def adding(nodes=(), weights=()):
    """The usual graph, with the sum of `extra` added to its output."""
    model = onnx.load_model_from_string(FILES()["onnx.bin"])
    graph = model.graph
    total = helper.make_node("ReduceSum", ["extra"], ["total"], keepdims=0)
    graph.node.extend([*nodes, total, helper.make_node("Add", [graph.output[0].name, "total"], ["sum"])])
    graph.initializer.extend(weights)
    graph.output[0].name = "sum"
    return model


def package(tmp_path, model, **changes):
    return write_zip(tmp_path / "model.zip", FILES() | {"onnx.bin": model.SerializeToString()} | changes)


def kept_in(file):
    tensor = TensorProto(name="extra", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=file)
    return tensor


def test_onnx_weights_are_read_from_the_package_and_never_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(bytes(16))
    entry = {"source": "onnx.bin", "external_data": {"source": "more"}}
    files = {"rdf.yaml": FILES()["rdf.yaml"] | {"weights": {"onnx": entry}}, "more": bytes(16)}
    objects = affseg.segment(package(tmp_path, adding(weights=[kept_in("more")]), **files), LABELS)
    assert same_objects(objects.read(), LABELS)
    constant = helper.make_node("Constant", [], ["extra"], value=kept_in("more"))
    for model in (adding(weights=[kept_in("private")]), adding([constant])):
        with pytest.raises(InputError, match="not part of the package"):
            affseg.segment(package(tmp_path, model, **files), LABELS, trust=True)


def test_onnx_weights_that_are_only_declared_are_refused(tmp_path):
    declared = TensorProto(name="extra", data_type=TensorProto.FLOAT, dims=[2**45])
    with pytest.raises(InputError, match="more numbers than they hold"):
        affseg.segment(package(tmp_path, adding(weights=[declared])), LABELS)


def test_onnx_that_is_more_than_arithmetic_needs_trust(tmp_path):
    sparse = helper.make_sparse_tensor(*(numpy_helper.from_array(np.zeros(1, t)) for t in ("f4", "i8")), [4])
    unfolding = adding([helper.make_node("Constant", [], ["extra"], sparse_value=sparse)])
    for model in (unfolding, adding([helper.make_node("Loop", [], ["extra"])])):
        with pytest.raises(NeedsTrust, match="more than plain arithmetic"):
            affseg.segment(package(tmp_path, model), LABELS)
    assert same_objects(affseg.segment(package(tmp_path, unfolding), LABELS, trust=True).read(), LABELS)


def test_onnx_gets_no_more_than_its_share_of_memory():
    """No computer could give it this tensor, so that the test takes no memory even where it fails."""
    shape = numpy_helper.from_array(np.array([2**48, 1]), "shape")
    nodes = [
        helper.make_node("Expand", ["zero", "shape"], ["large"]),
        helper.make_node("ReduceSum", ["large"], ["extra"]),
    ]
    model = adding(nodes, [shape, numpy_helper.from_array(np.zeros(1, "f4"), "zero")])
    training = onnx_graphs.open_session(model.SerializeToString(), {}, 1, trust=False)
    with pytest.raises(Exception, match="Available memory"):
        training.run(None, {"raw": np.zeros((1, 1, 32, 32), "f4")})


def test_a_long_text_that_aliases_repeat_is_refused(tmp_path):
    text = f"weights: {{}}\na: &a {'x' * 10**4}\nformat_version: [{'*a, ' * 1000}]"
    with pytest.raises(InputError, match="without end"):
        affseg.segment(write_zip(tmp_path / "model.zip", {"rdf.yaml": text}), LABELS)


def test_a_test_tensor_that_is_only_declared_is_done_without(tmp_path):
    declared = as_npy(np.zeros((1, 5, 8, 8), "f4")).replace(b"8, 8), }" + b" " * 14, b"99999999, 99999999), }")
    path = write_zip(tmp_path / "model.zip", FILES() | {"test_output.npy": declared})
    assert same_objects(affseg.segment(path, LABELS).read(), LABELS)


@pytest.mark.parametrize("seed", seeds(20))
def test_a_mutated_package_segments_or_is_refused(tmp_path, seed):
    rng, files = random.Random(seed), copy.deepcopy(FILES())
    done = mutate_values(files["rdf.yaml"], rng) if seed % 4 else ""
    path = write_zip(tmp_path / "model.zip", files)
    with opens_or_is_refused(done or mutate_bytes(path, rng)):
        assert affseg.segment(path, LABELS).read().shape == LABELS.shape
