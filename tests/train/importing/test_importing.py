"""No published file is used: these have random weights, under each program's keys.

The expected logits come from torchvision's ResNet-50 and the papers' formulas.
"""

from functools import cache

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from fgvc.errors import FgvcError
from fgvc_train.importing import conversion
from fgvc_train.importing.conversion import benchmark_labels
from tests.support import command, disturb

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@cache
def resnet():
    network = disturb(torchvision.models.resnet50(zero_init_residual=True)).requires_grad_(False)
    network.fc = nn.Identity()
    return network


def named(**modules):
    return nn.ModuleDict(modules).state_dict()


def parallel(tensors):
    return {f"module.{key}": tensor for key, tensor in tensors.items() if "num_batches" not in key}


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "PAPER_SIZE", 64)  # for speed

    def run(content, classes, name="weights.pth", source=None, **changes):
        torch.save(content, tmp_path / name)
        return conversion.import_checkpoint(
            tmp_path / name, classes, tmp_path / "run", source, changes
        )

    return run


def dcl(layout, outputs, votes):
    layers, bias = list(resnet().children()), layout == "elder"
    head, swap = nn.Linear(2048, outputs, bias), nn.Linear(2048, 2 * outputs if votes else 2, bias)
    backbone = {layout: nn.Sequential(*layers[:8])}
    if layout == "elder":
        stages = (
            *(nn.Sequential(*part) for part in (layers[:5], layers[5:6], layers[6:7])),
            layers[7],
        )
        backbone = {f"stage{number}_img": stage for number, stage in enumerate(stages, 1)}
    mask = nn.Conv2d(2048, 1, 1, bias=not bias)
    pooled = resnet()(IMAGES)
    logits = head(pooled) + (sum(swap(pooled).chunk(2, 1)) if votes else 0)
    return named(**backbone, classifier=head, classifier_swap=swap, Convmask=mask), logits


@pytest.mark.parametrize(
    ("layout", "outputs", "votes", "wrap"),
    [
        ("model", 201, True, parallel),
        ("elder", 200, True, parallel),
        ("backbone", 200, False, lambda tensors: {"epoch": 3, "model": tensors}),
    ],
)
def test_dcl(imported, layout, outputs, votes, wrap):
    tensors, logits = dcl(layout, outputs, votes)
    run = imported(wrap(tensors), "cub")
    actual = run.load_model().deploy()(IMAGES)["logits"]
    torch.testing.assert_close(actual, logits[:, -200:], atol=1e-3, rtol=1e-3)
    assert run.config.labels[0] == "Black footed Albatross"
    assert (run.config.recipe.resize, run.config.recipe.crop_fraction) == ("squash", 448 / 512)


def test_a_setting_that_would_add_random_weights_is_refused(imported):
    with pytest.raises(FgvcError, match="adversary_per_class cannot be set"):
        imported({}, "cub", adversary_per_class=True)


def crossx(outputs, pool=torch.amax, merges=True):
    network, tensors = resnet(), resnet().state_dict()

    def new(name, module):
        tensors.update({f"{name}.{key}": v for key, v in disturb(module).state_dict().items()})
        return module

    def gated(name, values, width):
        *earlier, block = network.get_submodule(name)
        x = nn.Sequential(*earlier)(values)
        branch = block.bn3(
            block.conv3(block.bn2(block.conv2(block.bn1(block.conv1(x)).relu())).relu())
        )
        parts = []
        for part in range(2):
            layers = nn.Linear(width, width // 256), nn.ReLU(), nn.Linear(width // 256, width)
            gate = new(f"{name}.{len(earlier)}.me.parts.{part}", nn.Sequential(*layers))
            parts.append((branch * gate(branch.mean((2, 3))).sigmoid()[..., None, None] + x).relu())
        return (branch + x).relu(), parts

    onward, middle = gated("layer3", nn.Sequential(*list(network.children())[:6])(IMAGES), 1024)
    _, last = gated("layer4", onward, 2048)
    merged = []
    for number, (fine, coarse) in enumerate(zip(middle, last, strict=True), 1):
        narrowed = new(f"conv2_{number}", nn.Conv2d(2048, 1024, 1, bias=False))(coarse)
        blend = new(f"conv3_{number}", nn.Conv2d(1024, 1024, 3, padding=1, bias=False))
        norm = new(f"bn3_{number}", nn.BatchNorm2d(1024))
        merged.append(norm(blend(fine + F.interpolate(narrowed, scale_factor=2))))
    logits = [
        new(name, nn.Linear(2 * maps[0].shape[1], outputs))(how(torch.cat(maps, 1), (2, 3)))
        for name, maps, how in (
            ("fc_ulti", last, torch.mean),
            ("fc_plty", middle, pool),
            ("fc_cmbn", merged, torch.mean),
        )
    ]
    return tensors, sum(logits[: 2 + merges])


def test_official_crossx_for_dogs_drops_its_untrained_branch(imported):
    tensors, logits = crossx(120, torch.mean, merges=False)
    run = imported({"state_dict": {}, "best_state_dict": parallel(tensors)}, "dogs")
    actual = run.load_model().deploy()(IMAGES)["logits"]
    torch.testing.assert_close(actual, logits, atol=1e-3, rtol=1e-3)
    assert run.config.recipe.crop_fraction == 1


def test_crossx_asks_which_program_wrote_it_where_that_matters(imported):
    tensors, logits = crossx(196)
    with pytest.raises(FgvcError, match="--source official or --source hawkeye"):
        imported(parallel(tensors), "cars")
    run = imported(parallel(tensors), "cars", source="hawkeye")
    actual = run.load_model().deploy()(IMAGES)["logits"]
    torch.testing.assert_close(actual, logits, atol=1e-3, rtol=1e-3)
    assert run.config.labels == benchmark_labels("cars", by_folder=False)


def test_the_sets_classes_in_either_order():
    for dataset, count in {"cub": 200, "cars": 196, "aircraft": 100, "dogs": 120}.items():
        own, by_folder = (benchmark_labels(dataset, order) for order in (False, True))
        assert len({*own}) == len({*own, *by_folder}) == count
        assert (own == by_folder) == (dataset != "cars")
    own, by_folder = (benchmark_labels("nabirds", order) for order in (False, True))
    assert len({*own}) == 555
    assert by_folder == own[-11:] + own[:-11]  # The ids 1000 to 1010 come first.


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file's code was run.",)


def test_a_file_that_does_not_fit_is_refused_by_name_and_leaves_nothing(imported, tmp_path):
    tensors, _ = dcl("backbone", 3, False)
    labels = tmp_path / "labels.txt"
    labels.write_text("a\r\nb\r\nc\r\n\r\n", "utf-8-sig")
    lacking = {key: tensor for key, tensor in tensors.items() if key != "backbone.4.0.bn1.bias"}
    for content, classes, message in [
        (tensors | {"extra.weight": torch.ones(1)}, labels, r"unknown keys: extra\.weight"),
        (lacking, labels, r"lacks the key backbone\.4\.0\.bn1\.bias"),
        ({"model.0.weight": IMAGES, "classifier.weight": torch.ones(3, 512)}, labels, "ResNet-50"),
        ({"model.0.weight": IMAGES, "classifier.weight": torch.ones(3, 2048)}, "cub", "3 outputs"),
        ({"fc_ulti.weight": IMAGES, "layer1.0.se.fc.weight": IMAGES}, "cub", "SENet"),
        ({"module.fc_ulti.weight": torch.ones(3, 4096)}, labels, "middle_pool=max"),
        ({"conv1.weight": IMAGES}, "cub", "not a DCL or Cross-X checkpoint"),
        ({"model": Trap()}, "cub", "could run code"),
    ]:
        with pytest.raises(FgvcError, match=message):
            imported(content, classes)
        assert not (tmp_path / "run").exists()
    assert imported(tensors, labels).config.labels == ("a", "b", "c")


def test_the_command_asks_for_the_classes():
    assert "--dataset or --labels" in command("train.importing", "weights.pth").stderr
