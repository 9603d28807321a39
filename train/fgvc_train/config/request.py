"""What the command line asks for, and the configuration that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fgvc._support.files import sha256
from fgvc.errors import invalid_fields
from fgvc.images.framing import Preprocessing
from fgvc_train.backbones import PRETRAINED, RANDOM, weights_file
from fgvc_train.config import RunConfig
from fgvc_train.config.recipe import Recipe
from fgvc_train.errors import RunError, SettingsError
from fgvc_train.methods import method_class, method_name
from fgvc_train.run import CONFIG_FILE, Run


@dataclass(frozen=True)
class TrainingRequest:
    """None leaves a choice to the defaults or, on resuming, to the run."""

    method: str
    data: Path
    out: Path
    backbone: str | None = None
    size: int | None = None
    weights: str | None = None
    recipe: str | None = None
    # Fields of the recipe, or of the method's settings.
    changes: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    device: str = "auto"
    resume: bool = False
    cascade: bool = False
    init: Path | None = None
    accumulate: int = 1

    def earlier_run(self) -> Run | None:
        if self.init and not (self.init / CONFIG_FILE).is_file():
            raise RunError(f"There is no run in {self.init}. Give --init a finished run's folder.")
        return Run.open(self.init) if self.init else None

    def origin(self) -> str:
        """What the backbone starts from, as `RunConfig.weights` records it."""
        if earlier := self.earlier_run():
            if self.weights:
                raise SettingsError(
                    "--init already sets the backbone's weights. Leave out --weights."
                )
            return sha256(earlier.finished_weights())
        if self.weights in (None, PRETRAINED, RANDOM):
            return self.weights or PRETRAINED
        return sha256(weights_file(self.weights))


def resolve_settings(
    method: str, defaults: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[Recipe, dict[str, Any]]:
    """The recipe and the method's settings, with `changes` applied to whichever they belong to."""
    kind, chosen = method_class(method), {**defaults, **changes}
    known = [*kind.Settings.model_fields, *Recipe.model_fields]
    if unknown := chosen.keys() - set(known):
        raise SettingsError(
            f"{method} has no setting called {', '.join(sorted(unknown))}. Its settings are: "
            f"{', '.join(known)}."
        )
    own = {key: chosen.pop(key) for key in kind.Settings.model_fields if key in chosen}
    try:
        return Recipe(**chosen), kind.Settings(**own).model_dump(mode="json")
    except ValidationError as error:
        raise SettingsError(f"Invalid setting. {invalid_fields(error)}.") from error


def check_size(size: int) -> None:
    try:
        Preprocessing(size=size)
    except ValidationError as error:
        raise SettingsError(f"Invalid setting. {invalid_fields(error)}.") from error


def require_same_settings(request: TrainingRequest, config: RunConfig, needs_origin: bool) -> None:
    """What the request leaves open stays as the run has it, whatever today's defaults are."""
    before = config.model_dump() | config.recipe.model_dump(mode="json") | config.settings
    asked: dict[str, Any] = {"method": method_name(request.method)}
    if asked["method"] == config.method:
        stored = config.recipe.model_dump() | config.settings
        recipe, settings = resolve_settings(config.method, stored, request.changes)
        asked |= recipe.model_dump(mode="json") | settings
    asked |= {"backbone": request.backbone, "size": request.size, "seed": request.seed}
    asked["recipe_name"] = request.recipe if config.recipe_name else None
    if needs_origin or request.weights or request.init:
        asked["weights"] = request.origin()
    if changed := [
        f"{key.removesuffix('_name')} was {before[key]}"
        for key, value in asked.items()
        if value is not None and value != before.get(key, value)
    ]:
        raise RunError(
            f"The run in {request.out} was started with different settings: {', '.join(changed)}. "
            "Repeat its original command with --resume, or train in a new folder."
        )
