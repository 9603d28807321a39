"""Where each program keeps a method's weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from fgvc_train.data.findings import abbreviate
from fgvc_train.errors import SettingsError
from fgvc_train.importing.checkpoint import ExternalCheckpoint
from fgvc_train.methods.base import Method
from fgvc_train.methods.crossx import CrossX, Merge
from fgvc_train.methods.dcl import Dcl

_STAGES = "conv1", "bn1", "layer1", "layer2", "layer3", "layer4"
_WIDTH = 2048


class Layout(ABC):
    method: str
    origin: str
    outputs: int
    # The recipe's fields and the method's settings that differ from the paper's for CUB.
    changes: Mapping[str, Any]
    sorts_by_folder = False
    # Whether its labels may count from 1, which leaves output 0 unused.
    counts_from_one = False

    @abstractmethod
    def fill(self, model: Method) -> None: ...


class _DclLayout(Layout):
    method = "dcl"

    def __init__(self, file: ExternalCheckpoint, origin: str, stages: str) -> None:
        self.file, self.origin, self.stages = file, origin, stages.split()
        self.outputs = len(file.take("classifier.weight", -1, _WIDTH))
        self.counts_from_one = origin == "DCL"
        self.changes = {"head_bias": origin == "DCL, elder_master"}

    def fill(self, model: Method) -> None:
        file, head = self.file, cast(Dcl, model).head
        for ours, theirs in zip(_STAGES, self.stages, strict=True):
            file.fill(model.backbone.network.get_submodule(ours), theirs)
        file.discard(["Convmask.weight", "Convmask.bias"])
        for name, tensor in head.state_dict().items():
            weights = file.take(f"classifier.{name}", self.outputs, *tensor.shape[1:])
            adversary = file.take(f"classifier_swap.{name}", -1, *tensor.shape[1:])
            if len(adversary) != 2:  # With a row for each class and state, it votes too.
                votes = file.take(f"classifier_swap.{name}", 2 * self.outputs, *tensor.shape[1:])
                weights = weights + votes[: self.outputs] + votes[self.outputs :]
            tensor.copy_(weights[-len(tensor) :])


class _CrossXLayout(Layout):
    method = "crossx"

    def __init__(
        self, file: ExternalCheckpoint, dataset: str | None, given: Mapping[str, Any]
    ) -> None:
        if any(".se." in key for key in file.tensors):
            raise file.error("is an SENet-50 model. Only ResNet-50 models can be imported.")
        self.file = file
        self.outputs, inputs = file.take("fc_ulti.weight", -1, -1).shape
        self.changes = {"parts": inputs // _WIDTH}
        self.origin = {"official": "Cross-X", "hawkeye": "Hawkeye", None: "Cross-X or Hawkeye"}[
            file.source
        ]
        if file.source == "hawkeye" or dataset == "cub":
            return
        if dataset is None:
            if "middle_pool" not in given:
                raise SettingsError(
                    "The official Cross-X code chooses its pooling and crop by data set, and does "
                    "not store them. If the model was trained with the settings for CUB, or by "
                    "Hawkeye, add --set middle_pool=max. If it was trained with the settings for "
                    "Cars, add --set middle_pool=mean --set crop_fraction=1."
                )
        elif file.source is None:
            raise SettingsError(
                f"The official Cross-X code and Hawkeye treat {dataset} differently, and either "
                f"may have written {file.path}. Add --source official or --source hawkeye."
            )
        else:
            self.sorts_by_folder = True
            self.changes |= {
                "middle_pool": "max" if dataset == "nabirds" else "mean",
                "merge": dataset != "dogs",
            } | ({"crop_fraction": 1} if dataset in ("cars", "dogs") else {})

    def fill(self, model: Method) -> None:
        file, branches = self.file, cast(CrossX, model).branches
        for stage in _STAGES:
            file.fill(model.backbone.network.get_submodule(stage), stage)
        file.fill(branches.middle_gates, "layer3.5.me.parts")
        file.fill(branches.last_gates, "layer4.2.me.parts")
        for number, merge in enumerate(cast(list[Merge], branches.merges), 1):
            file.fill(merge.narrow, f"conv2_{number}")
            file.fill(merge.blend, f"conv3_{number}")
            file.fill(merge.norm, f"bn3_{number}")
        for branch, head in cast(Mapping[str, nn.Module], branches.heads).items():
            file.fill(head, {"last": "fc_ulti", "middle": "fc_plty", "merged": "fc_cmbn"}[branch])
        if not branches.merges:  # The file has that branch all the same, untrained.
            file.discard(k for k in file.tensors if re.match(r"(conv[23]|bn3)_\d+\.|fc_cmbn\.", k))


_DCL_STAGES = {
    "DCL": "model.0 model.1 model.4 model.5 model.6 model.7",
    "DCL, elder_master": (
        "stage1_img.0 stage1_img.1 stage1_img.4 stage2_img.0 stage3_img.0 stage4_img"
    ),
    "Hawkeye": "backbone.0 backbone.1 backbone.4 backbone.5 backbone.6 backbone.7",
}


def recognise(file: ExternalCheckpoint, dataset: str | None, given: Mapping[str, Any]) -> Layout:
    roots = {key.partition(".")[0] for key in file.tensors}
    for origin, stages in _DCL_STAGES.items():
        if stages.partition(".")[0] in roots:
            return _DclLayout(file, origin, stages)
    if roots & {"fc_ulti", "fc_plty"}:
        return _CrossXLayout(file, dataset, given)
    raise file.error(
        f"is not a DCL or Cross-X checkpoint: its keys are {abbreviate(list(file.tensors))}. To "
        "train from a plain backbone's weights, use fgvc-train --weights FILE."
    )
