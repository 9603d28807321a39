"""The engine cache, the GPU runtimes' shared code, and what `auto` does when an engine fails.

TensorRT and CUDA are stand-ins here.
"""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from importlib import import_module

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import fgvc
from fgvc.bundle import Bundle
from fgvc.bundle.probes import probe_images
from fgvc.errors import RuntimeUnavailableError, VerificationError
from fgvc.runtimes.base import RuntimeOptions
from fgvc.runtimes.cpu import CpuRuntime
from fgvc.runtimes.gpu.engines import engine_path, read_engine, store_engine
from fgvc.runtimes.selection import unavailable
from tests.fgvc.runtimes.gpu_stand_ins import MAGIC, Cuda, TensorRt
from tests.support import SIZE

OPTIONS = RuntimeOptions(max_batch=3)
MODULE = "fgvc.runtimes.tensorrt"


@pytest.fixture
def file(bundle_of, tmp_path):
    folder = shutil.copytree(bundle_of("baseline").folder, tmp_path / "bundle")
    return Bundle.open(folder).graph_file("model", "tensorrt", "fp32")


@pytest.fixture
def trt(monkeypatch):
    cudart = pytest.importorskip("cuda.bindings.runtime")
    stand_in = TensorRt(Cuda(cudart.cudaError_t))
    for name, function in stand_in.cuda.functions().items():
        monkeypatch.setattr(cudart, name, function)
    monkeypatch.setitem(sys.modules, "tensorrt", stand_in)
    monkeypatch.delitem(sys.modules, MODULE, raising=False)
    monkeypatch.setattr(import_module(MODULE), "build_engine", stand_in.build)
    yield stand_in
    sys.modules.pop(MODULE, None)  # It is bound to the stand-in.


def start(file):
    return import_module(MODULE).runtime_for(OPTIONS)(file, OPTIONS)


def serve_once(file):
    """Start, hold the answers to the CPU's, close, and return where the engine belongs."""
    pixels = probe_images(4, SIZE, SIZE, seed=9)
    expected = CpuRuntime(file, OPTIONS).run(pixels)["logits"]
    with closing(start(file)) as runtime:
        np.testing.assert_allclose(runtime.run(pixels)["logits"], expected, atol=1e-4)
    return runtime.engine_path


def plan_with_other_weights(path):
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if weight.data_type == TensorProto.FLOAT and len(weight.dims) == 2:
            weight.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weight), weight.name))
    return MAGIC + model.SerializeToString()


def plan_with_logits_through(operator, count, dtype, **attributes):
    def plan_for(path):
        model = onnx.load(path)
        for node in model.graph.node:
            for names in node.input, node.output:
                names[:] = ["inner" if name == "logits" else name for name in names]
        model.graph.node.append(
            helper.make_node(operator, ["inner"] * count, ["logits"], **attributes)
        )
        logits = model.graph.output[0].type.tensor_type
        logits.elem_type = dtype
        logits.shape.dim[1].dim_value *= count
        return MAGIC + model.SerializeToString()

    return plan_for


BAD_PLANS = {
    "could not load the engine": lambda _: b"no engine",
    "disagrees with the FP32 graph": plan_with_other_weights,
    "'logits' as HALF": plan_with_logits_through(
        "Cast", 1, TensorProto.FLOAT16, to=TensorProto.FLOAT16
    ),
    "not float32": plan_with_logits_through("Concat", 2, TensorProto.FLOAT, axis=1),
}


def test_the_key_changes_with_all_that_an_engine_is_tied_to(file):
    manifest = file.bundle.manifest
    files = manifest.files | {file.path.name: "0" * 64}
    retrained = replace(file.bundle, manifest=manifest.model_copy(update={"files": files}))
    keys = [
        (file, "11.4.0", "H100-sm90", 32),
        (replace(file, bundle=retrained), "11.4.0", "H100-sm90", 32),
        (file.bundle.graph_file("model", "tensorrt", "fp16"), "11.4.0", "H100-sm90", 32),
        (file, "11.4.1", "H100-sm90", 32),
        (file, "11.4.0", "H200-sm90", 32),
        (file, "11.4.0", "H100-sm90", 16),
    ]
    assert len({engine_path(*key) for key in keys}) == len(keys)


def test_no_gpu_name_leads_out_of_the_engines_folder(file):
    path = engine_path(file, "11.4.0", "Quadro RTX/../4000 (Max-Q)", 32)
    assert path.parent == file.bundle.folder / "engines"
    assert " " not in path.name


def test_storing_replaces_the_engine_and_leaves_nothing_else(tmp_path, caplog):
    path = tmp_path / "engines" / "a.engine"
    assert read_engine(path) is None
    store_engine(path, b"first")
    store_engine(path, b"second")
    assert read_engine(path) == b"second"
    assert list(path.parent.iterdir()) == [path]
    assert not caplog.records


def test_an_engine_is_built_once_and_replayed_as_a_graph(trt, file):
    path = serve_once(file)
    assert serve_once(file) == path
    assert trt.builds == 1
    assert list(path.parent.iterdir()) == [path]
    assert trt.cuda.replays > 0
    assert not trt.cuda.memory


def test_a_bundle_that_cannot_hold_engines_still_serves(trt, file, caplog):
    (file.bundle.folder / "engines").touch()
    serve_once(file)
    assert "cannot be read" in caplog.text
    assert "could not be cached" in caplog.text


@pytest.mark.parametrize("fault", BAD_PLANS)
def test_a_bad_cached_engine_is_rebuilt_once(trt, file, fault, caplog):
    path = serve_once(file)
    path.write_bytes(BAD_PLANS[fault](file.path))
    serve_once(file)
    serve_once(file)
    assert trt.builds == 2
    assert caplog.text.count(fault) == 1
    assert not trt.cuda.memory


@pytest.mark.parametrize("fault", BAD_PLANS)
def test_a_bad_new_engine_is_refused_and_not_cached(trt, file, fault):
    trt.plan_for = BAD_PLANS[fault]
    with pytest.raises((RuntimeUnavailableError, VerificationError), match=fault):
        start(file)
    assert trt.builds == 1
    assert not (file.bundle.folder / "engines").exists()
    assert not trt.cuda.memory


def test_a_rebuild_that_fails_too_is_the_last(trt, file):
    serve_once(file).write_bytes(plan_with_other_weights(file.path))
    trt.plan_for = plan_with_other_weights
    with pytest.raises(VerificationError):
        start(file)
    assert trt.builds == 2


@pytest.mark.parametrize(
    ("capturable", "invalidated"), [(False, False), (False, True), (True, True)]
)
def test_an_engine_that_cannot_be_captured_runs_without_graphs(
    trt, file, caplog, capturable, invalidated
):
    trt.capturable, trt.cuda.invalidated = capturable, invalidated
    serve_once(file)
    assert trt.cuda.replays == 0
    assert "cannot be captured as a CUDA graph" in caplog.text


def test_a_library_that_cannot_start_names_the_driver(trt, file):
    trt.starts = False
    with pytest.raises(RuntimeUnavailableError, match="driver r580"):
        start(file)


@pytest.mark.parametrize("version", ["8.6.1", "10.3.0", "12.0.0.1"])
def test_an_unchecked_version_is_refused(trt, file, version):
    trt.__version__ = version
    with pytest.raises(RuntimeUnavailableError, match=f"TensorRT {version} is installed"):
        start(file)


def test_bindings_without_their_libraries_name_the_install_command(monkeypatch, tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvonnxparser.so.11: not found')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in "tensorrt", MODULE:
        monkeypatch.delitem(sys.modules, name, raising=False)
    reason = unavailable("tensorrt", OPTIONS)
    assert "libnvonnxparser" in reason
    assert "[gpu,tensorrt]" in reason


def test_uploads_that_overlap_reach_their_own_batches(trt, file):
    pixels = probe_images(12, SIZE, SIZE, seed=3)
    expected = CpuRuntime(file, OPTIONS).run(pixels)["logits"]
    batches = [slice(start % 9, start % 9 + 1 + start % 3) for start in range(30)]
    with closing(start(file)) as runtime, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda rows: runtime.run(pixels[rows])["logits"], batches))
    for rows, logits in zip(batches, results, strict=True):
        np.testing.assert_allclose(logits, expected[rows], atol=1e-4)


def test_tuning_that_fails_its_check_is_left_out(trt, file, caplog):
    class Tuned(import_module(MODULE).TensorRtRuntime):
        def _tuning(self):
            return "a trick"

        def _load(self):
            self._plan = (plan_with_other_weights if self.tuned else trt.plan_for)(file.path)
            super()._load()

    with closing(Tuned(file, OPTIONS)) as runtime:
        assert str(runtime).endswith("without a trick")
    assert "is tried again without a trick" in caplog.text
    assert "disagrees with the FP32 graph" in caplog.text
    assert not trt.cuda.memory


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
class TestAuto:
    def test_it_takes_the_gpu_and_fp16(self, trt, file):
        with fgvc.load(file.bundle.folder, max_batch=2) as classifier:
            assert str(classifier.runtime).startswith("fp16 on the tensorrt runtime")

    def test_a_variant_that_fails_gives_way_to_the_next(self, trt, file, caplog):
        sound = trt.plan_for
        trt.plan_for = lambda path: b"no engine" if "fp16" in path.name else sound(path)
        with fgvc.load(file.bundle.folder, max_batch=2) as classifier:
            assert str(classifier.runtime).startswith("fp32 on the tensorrt runtime")
        assert "model.fp16.onnx cannot run as fp16 on the tensorrt runtime" in caplog.text

    @pytest.mark.parametrize("plan", [plan_with_other_weights, lambda _: 1 / 0])
    def test_it_ends_on_the_cpu_and_says_why(self, trt, file, caplog, plan):
        trt.plan_for = plan
        assert fgvc.load(file.bundle.folder, max_batch=2).runtime.device == "cpu"
        assert len(re.findall("disagrees with the FP32 graph|division by zero", caplog.text)) == 2
        assert not trt.cuda.memory

    @pytest.mark.parametrize("options", [{"device": "cuda"}, {"runtime": "tensorrt"}], ids=str)
    def test_a_gpu_that_was_asked_for_is_not_replaced_by_the_cpu(self, trt, file, options):
        trt.plan_for = plan_with_other_weights
        with pytest.raises(VerificationError):
            fgvc.load(file.bundle.folder, max_batch=2, **options)

    def test_an_old_gpu_is_named(self, trt, file, caplog, monkeypatch):
        trt.cuda.gpu.name, trt.cuda.gpu.major = b"Tesla V100", 7
        monkeypatch.setattr("shutil.which", lambda name: name)
        assert fgvc.load(file.bundle.folder).runtime.device == "cpu"
        assert "The Tesla V100 is too old: it has compute capability 7.0" in caplog.text
        with pytest.raises(RuntimeUnavailableError, match=r"need 7\.5 or more"):
            fgvc.load(file.bundle.folder, device="cuda")
