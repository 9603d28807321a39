"""What tests of several stages share."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from fgvc.bundle.probes import probe_images
from fgvc_export.heldout import held_out_photos
from fgvc_train.backbones import RANDOM, create_backbone
from fgvc_train.config import RunConfig
from fgvc_train.config.auto import auto_settings
from fgvc_train.config.request import TrainingRequest, resolve_settings
from fgvc_train.data.feed import Batch
from fgvc_train.methods import method_class
from fgvc_train.run.tensors import load_tensors

# timm's miniatures of each family, which need no download.
BACKBONE = "test_resnet"
FAMILIES = (BACKBONE, "test_convnext", "test_vit")
SIZE = 128


def build(method, backbone=BACKBONE, size=SIZE, classes=4, recipe="auto", **changes):
    """A method with random weights, as it is before training."""
    torch.manual_seed(0)
    network = create_backbone(backbone, size)
    kind = method_class(method)
    auto = auto_settings(kind, network, pretrained=False, processes=1)
    defaults = auto if recipe == "auto" else kind.paper_recipe.model_dump()
    recipe, settings = resolve_settings(method, defaults, changes)
    labels = tuple(f"class {index}" for index in range(classes))
    config = RunConfig(
        method=method, backbone=backbone, size=size, labels=labels, recipe=recipe, settings=settings
    )
    return kind(config, network)


@torch.no_grad()
def disturb(model):
    """Move every weight and batch-norm statistic off its start, where zeros would hide faults."""
    torch.manual_seed(1)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (
            0.2 if weight.ndim < 2 else 0.3 / weight[0].numel() ** 0.5
        )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.2)
            layer.running_var.uniform_(0.7, 1.5)
    return model.eval()


def images_for(model, count):
    size = model.config.size
    return model.normalise(torch.from_numpy(probe_images(count, size, size)))


def batch_for(model, labels):
    count = len(labels)
    transforms = torch.eye(2, 3).expand(count, 2, 3) / model.config.size
    return Batch(images_for(model, count), torch.tensor(labels), torch.arange(count), transforms)


def tiny_request(method, data, out, **fields):
    changes = {"epochs": 2, "batch_size": 8, "lr": 1e-3, "val_fraction": 0.25}
    changes |= fields.pop("changes", {})
    fields = {"backbone": BACKBONE, "size": SIZE, "weights": RANDOM, "device": "cpu"} | fields
    return TrainingRequest(method, data, out, changes=changes, **fields)


def encoded(pixels, format="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def command(stage, *arguments, cwd=None, **options):
    """Run `fgvc-<stage>` in a process of its own."""
    words = [sys.executable, "-m", f"fgvc_{stage}", *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=600, **options)


def photos_in(folder):
    return sorted(Path(folder).rglob("*.jpg"))


def validation_top1(run):
    return json.loads(run.history_file.read_text())[-1]["val_top1"]


def write_photos(root, *paths, size=(24, 16)):
    for path, pixels in zip(paths, probe_images(len(paths), *size), strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(encoded(pixels))
    return root


def weights_of(folder):
    return load_tensors(folder / "model.safetensors")[0]


def on_loopback_alone(*words):
    """The words that run a command in a network namespace of its own, where that is allowed."""
    raise_loopback = (
        "import fcntl, os, socket, struct, sys;"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41));"  # SIOCSIFFLAGS
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    isolate = ["unshare", "--map-root-user", "--net", sys.executable, "-c", raise_loopback]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("This machine allows no network namespace")
    return [*isolate, *map(str, words)]


def held_out_of(run, data):
    return held_out_photos(run.config, run.photos(), data)


def relabelled(bundle, folder, labels):
    """A copy of the bundle in `folder`, with other names for its classes."""
    shutil.copytree(bundle.folder, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"labels": labels}))
    return folder
