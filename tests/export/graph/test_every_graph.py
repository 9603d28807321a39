"""What holds for the files of every registered method."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper

import fgvc
from fgvc.bundle.probes import probe_images
from fgvc_train.methods import METHODS
from tests.support import SIZE

pytestmark = pytest.mark.parametrize("method", METHODS)


def weights_in(path):
    return [numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]


def test_onnx_equals_pytorch_whatever_the_batch(method, run_of, bundle_of):
    model, pixels = run_of(method).load_model(), probe_images(3, SIZE, SIZE)
    expected = model(model.normalise(torch.from_numpy(pixels)))["logits"].numpy()
    runtime = fgvc.load(bundle_of(method).folder, runtime="cpu").runtime
    np.testing.assert_allclose(runtime.run(pixels)["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(runtime.run(pixels[2:])["logits"], expected[2:], atol=1e-4)


def test_the_files_are_standard_onnx_with_uint8_input_and_a_dynamic_batch(method, bundle_of):
    paths = sorted(bundle_of(method).folder.glob("*.onnx"))
    assert len(paths) >= 2
    for path in paths:
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
        image = model.graph.input[0]
        assert (image.name, image.type.tensor_type.elem_type) == ("image", TensorProto.UINT8)
        axes = [axis.dim_param or axis.dim_value for axis in image.type.tensor_type.shape.dim]
        assert axes == ["batch", SIZE, SIZE, 3]
        assert model.graph.output[0].name == "logits"
        assert {o.type.tensor_type.elem_type for o in model.graph.output} == {TensorProto.FLOAT}


def test_the_fp16_graph_really_holds_fp16_convolutions(method, bundle_of):
    folder = bundle_of(method).folder

    def filters(name, dtype):
        return sum(w.size for w in weights_in(folder / name) if w.ndim == 4 and w.dtype == dtype)

    assert filters("model.onnx", np.float16) == 0
    assert filters("model.fp16.onnx", np.float16) > filters("model.onnx", np.float32) / 2


def test_no_training_only_weight_is_in_the_file(method, run_of, bundle_of):
    model = run_of(method).load_model()
    shipped = np.concatenate(
        [w.ravel() for w in weights_in(bundle_of(method).folder / "model.onnx")]
    )
    assert shipped.size > 100_000
    for name in model.training_only:
        for weight in model.get_submodule(name).parameters():
            assert weight.numel() < 8 or np.isin(weight.numpy(), shipped).mean() < 0.2, name


def test_no_file_names_a_path_of_the_exporting_machine(method, bundle_of):
    for path in bundle_of(method).folder.glob("*.*"):
        content = path.read_bytes()
        assert b"site-packages" not in content, path.name
        assert b"fgvc_train/" not in content, path.name
