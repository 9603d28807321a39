"""State whose length only the training photos decide."""

from typing import Any

from torch import Tensor, nn


class Table(nn.Module):
    """A buffer that takes the shape of whatever is assigned to it or loaded into it."""

    rows: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *rest: Any, **options: Any
    ) -> None:
        if (stored := state_dict.get(f"{prefix}rows")) is not None:
            self.rows = self.rows.new_empty(stored.shape)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
