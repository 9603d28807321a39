"""A run's folder. docs/training.md lists its files."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from fgvc._support.files import read_versioned, write_atomically, write_record
from fgvc._support.tables import write_csv
from fgvc.errors import invalid_fields
from fgvc_train.backbones import create_backbone
from fgvc_train.config import RunConfig
from fgvc_train.data import PhotoSet
from fgvc_train.data.photos import Skipped
from fgvc_train.errors import RunError
from fgvc_train.methods import method_class
from fgvc_train.methods.base import Method
from fgvc_train.run.tensors import load_tensors

CONFIG_FILE = "run.json"
WEIGHTS_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
FIRST_STAGE_FOLDER = "small"


@dataclass(frozen=True)
class Run:
    folder: Path
    config: RunConfig

    @classmethod
    def create(cls, folder: Path, config: RunConfig, photos: PhotoSet) -> "Run":
        folder.mkdir(parents=True, exist_ok=True)
        newest = RunConfig.model_fields["format_version"].default
        write_record(folder / CONFIG_FILE, config.model_copy(update={"format_version": newest}))
        write_atomically(folder / "photos.json", photos.model_dump_json().encode())
        if photos.skipped:
            write_csv(folder / "skipped.csv", Skipped._fields, photos.skipped)
        return cls(folder, config)

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (folder / CONFIG_FILE).is_file():
            raise RunError(
                f"There is no run in {folder}. Train one with `fgvc-train --method NAME --data "
                "DIR`, import one with `fgvc-import CHECKPOINT`, or name another folder with --run."
            )
        return cls(folder, read_versioned(folder / CONFIG_FILE, RunConfig, RunError))

    @property
    def weights_file(self) -> Path:
        return self.folder / WEIGHTS_FILE

    @property
    def checkpoint_file(self) -> Path:
        return self.folder / CHECKPOINT_FILE

    @property
    def history_file(self) -> Path:
        return self.folder / "history.json"

    def photos(self) -> PhotoSet:
        path = self.folder / "photos.json"
        try:
            return PhotoSet.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise RunError(f"{path} is damaged ({invalid_fields(error)}). Restore it.") from error

    def finished_weights(self) -> Path:
        if not self.weights_file.is_file():
            raise RunError(
                f"The run in {self.folder} has not finished. Repeat its fgvc-train command with "
                "--resume."
            )
        return self.weights_file

    def load_model(self) -> Method:
        """The finished training model, on the CPU and in eval mode."""
        config, weights = self.config, self.finished_weights()
        model = method_class(config.method)(config, create_backbone(config.backbone, config.size))
        model.load_state_dict(load_tensors(weights)[0])
        return model.eval().requires_grad_(False)
