import fgvc
from fgvc_bench.harness.stages import first_call, inputs_by_graph
from fgvc_bench.harness.uploads import generated_uploads
from fgvc_bench.models.stub import stub_bundle
from fgvc_bench.models.untrained import model_or_default, one_pass, sending_on


def test_the_default_model_zooms_and_its_peers_does_not():
    for on_gpu, ours, theirs in (False, 196, 224), (True, 336, 448):
        model = model_or_default(None, None, on_gpu)
        assert model[1:] == (ours, "zoom")
        assert one_pass(model, on_gpu) == (model.backbone, theirs, "crop")


def test_an_untrained_glance_looks_once_and_sends_on_the_assumed_share(untrained_zoom):
    bodies = generated_uploads(160, 120, count=8)
    for percent, count in (25, 2), (100, 8):
        with fgvc.load(sending_on(untrained_zoom, percent, bodies).folder, variant="fp32") as model:
            inputs = inputs_by_graph(model, bodies)
        assert {graph: len(pixels) for graph, pixels in inputs.items()} == {
            "small": 8,
            "model": count,
        }


def test_a_stub_that_zooms_finds_a_far_subject(tmp_path):
    bundle = stub_bundle(tmp_path / "stub", 32, "zoom")
    (body,) = generated_uploads(400, 300, count=1)
    assert first_call(bundle.manifest, body).pictures[0].frame.box == (0, 0, 400, 300)
    left, _, right, _ = fgvc.load(bundle.folder).classify(body).regions[0].box
    assert right - left < 150
