"""Another program's checkpoint. Each of its tensors must be used or explicitly discarded."""

import pickle
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fgvc_train.data.findings import abbreviate
from fgvc_train.errors import RunError

# The key that holds the weights -> the code that writes it.
_CONTAINERS = {"best_state_dict": "official", "state_dict": "official", "model": "hawkeye"}
_PARALLEL = "module."


class ExternalCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = torch.load(path, "cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
            raise self.error(
                "is damaged, or contains Python objects that could run code when loaded. Download "
                "it again or, if you trust it, load it yourself and save only its state_dict()."
            ) from error
        container = next((k for k in _CONTAINERS if isinstance(content, dict) and k in content), "")
        content = content[container] if container else content
        if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
            raise self.error("contains no named weights. Save the model's state_dict().")
        if others := [key for key, value in content.items() if not isinstance(value, Tensor)]:
            raise self.error(f"has unknown keys: {abbreviate(others)}. Save only the state_dict().")
        self.tensors: dict[str, Tensor] = {
            key.removeprefix(_PARALLEL): tensor for key, tensor in content.items()
        }
        # Both programs' files of Cross-X have the same keys. This is all that may tell them apart.
        self.source = _CONTAINERS.get(container)
        if path.suffix == ".model":
            self.source = "official"
        self._used: set[str] = set()

    def error(self, cause: str) -> RunError:
        return RunError(f"{self.path} {cause}")

    def take(self, key: str, *shape: int) -> Tensor:
        """A length of -1 may be any."""
        if key not in self.tensors:
            raise self.error(
                f"lacks the key {key}. Only complete, unmodified ResNet-50 models can be imported."
            )
        tensor = self.tensors[key]
        if tensor.ndim != len(shape) or any(
            wanted not in (-1, length) for wanted, length in zip(shape, tensor.shape, strict=True)
        ):
            raise self.error(
                f"has the shape {list(tensor.shape)} for {key}, where {list(shape)} is expected. "
                "Only ResNet-50 models can be imported."
            )
        if not tensor.isfinite().all():
            raise self.error(f"has NaN or infinity in {key}. Use an earlier checkpoint.")
        self._used.add(key)
        return tensor.float() if tensor.is_floating_point() else tensor

    def fill(self, module: torch.nn.Module, prefix: str) -> None:
        for name, tensor in module.state_dict().items():
            key = f"{prefix}.{name}"
            if key in self.tensors or not name.endswith("num_batches_tracked"):
                tensor.copy_(self.take(key, *tensor.shape))

    def discard(self, keys: Iterable[str]) -> None:
        self._used.update(keys)

    def require_none_left(self) -> None:
        if unknown := sorted(self.tensors.keys() - self._used):
            raise self.error(
                f"has unknown keys: {abbreviate(unknown)}. Only unmodified ResNet-50 models can "
                "be imported."
            )
