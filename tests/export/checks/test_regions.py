"""What follows a zoom or a search is compared at equal regions, at export and at start-up."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fgvc
from fgvc.bundle import GraphFile
from fgvc.bundle.probes import probe_images
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.cpu import CpuRuntime
from fgvc.runtimes.regions import GraphAtRegions
from fgvc.runtimes.startup import check_against_fp32
from fgvc_export.checks.verification import reference_for, verify_runtime
from tests.support import SIZE, held_out_of


def add_to(graph, node, amount):
    """Whatever reads the node's output now reads it with `amount` added."""
    name, node.output[0] = node.output[0], f"{node.output[0]}_before"
    graph.initializer.append(numpy_helper.from_array(np.float32(amount), f"{name}_amount"))
    addition = helper.make_node("Add", [node.output[0], f"{name}_amount"], [name])
    graph.node.insert(list(graph.node).index(node) + 1, addition)


def move_regions(graph, amount):
    """In both methods, the first sigmoid places the regions."""
    add_to(graph, next(node for node in graph.node if node.op_type == "Sigmoid"), amount)


def round_differently(graph):
    """It stands in for rounding, which a trained network magnifies far more than a tiny one."""
    moves = {tensor.name for tensor in graph.initializer if tensor.dims == [189, 4]}
    winners = [node for node in graph.node if node.op_type == "Gather" and node.input[0] in moves]
    if winners:
        add_to(graph, winners[0], 5e-4)
    else:
        move_regions(graph, 3e-3)


def spoil_last_layer(graph):
    add_to(graph, [node for node in graph.node if node.op_type == "Conv"][-1], 0.1)


def look_beside_the_regions(graph):
    grid = [node for node in graph.node if node.op_type == "GridSample"][-1].input[1]
    add_to(graph, next(node for node in graph.node if grid in node.output), 0.05)


@pytest.fixture(params=["racnn", "deeplac"])
def method(request):
    return request.param


@pytest.fixture(params=["export", "start-up"])
def check(request, method, run_of):
    if request.param == "start-up":
        return partial(check_against_fp32, batch_sizes=[1, 3])
    run = run_of(method)
    reference = reference_for(run.load_model(), "model", held_out_of(run, None))
    return partial(verify_runtime, against=reference)


@pytest.fixture
def edited(method, bundle_of, tmp_path):
    def runtime(*edits):
        model = onnx.load(bundle_of(method).folder / "model.onnx")
        for edit in edits:
            edit(model.graph)
        onnx.save(model, path := tmp_path / "model.onnx")
        return CpuRuntime(GraphFile(bundle_of(method), "model", "fp32", path), RuntimeOptions())

    return runtime


def test_rounding_that_a_zoom_magnifies_passes(edited, check):
    rounded, images = edited(round_differently), probe_images(5, SIZE, SIZE)
    expected = edited().run(images)["embedding"]
    assert np.abs(rounded.run(images)["embedding"] - expected).max() > 1e-3 * np.abs(expected).max()
    check(rounded)


@pytest.mark.parametrize(
    ("fault", "output"),
    [
        (partial(move_regions, amount=0.03), "boxes"),
        (spoil_last_layer, "logits|embedding"),
        (look_beside_the_regions, "logits|embedding"),
    ],
    ids=["box", "layer", "zoom"],
)
def test_a_wrong_box_or_a_fault_behind_it_fails(edited, check, fault, output):
    with pytest.raises(fgvc.VerificationError, match=f"'({output})' is off"):
        check(edited(fault))


def test_the_file_and_the_training_model_look_alike_at_any_regions(method, run_of, bundle_of):
    run, file = run_of(method), bundle_of(method).graph_file("model", "cpu", "fp32")
    (pixels,), _, outputs, rerun = reference_for(run.load_model(), "model", held_out_of(run, None))
    given = {name: outputs[name][:1] for name in ("boxes", "poses") if name in outputs}
    np.testing.assert_allclose(rerun(0, given)["embedding"], outputs["embedding"][:1], atol=1e-4)
    given = {name: values + np.float32([0.1, -0.05, 0.1, -0.05]) for name, values in given.items()}
    expected, actual = rerun(0, given), GraphAtRegions(file).run([pixels[:1]], given)
    assert np.abs(expected["embedding"] - outputs["embedding"][:1]).max() > 1e-2
    for name in "embedding", "boxes":
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4)
