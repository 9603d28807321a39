"""The control that the overhead test must notice: a run with about a tenth more work."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fgvc_train.methods.base import Method
from fgvc_train.run import Run

# With 5 %, a GPU's time grew by only 1 % at some batch sizes, which is within the test's margin.
EXTRA_WORK = 0.1


class HeavierRun(Run):
    """Repeats one of its backbone's own blocks, so the extra work is of the usual kind."""

    def load_model(self) -> Method:
        model = super().load_model()
        shares = _repeatable_blocks(model.backbone, self.config.size)
        # Of equal blocks the first: its map is the largest, so it costs time on any device.
        name = min(shares, key=lambda name: abs(shares[name] - EXTRA_WORK))
        block = model.backbone.get_submodule(name)
        copies = (deepcopy(block) for _ in range(max(1, round(EXTRA_WORK / shares[name]))))
        model.backbone.set_submodule(name, nn.Sequential(block, *copies))
        return model.eval()


def _repeatable_blocks(backbone: nn.Module, size: int) -> dict[str, float]:
    """Each module whose output can be its input, with its share of the arithmetic."""
    counter = FlopCounterMode(display=False)
    before: dict[str, int] = {}
    work: dict[str, int] = {}

    def watch(name: str, module: nn.Module) -> list[torch.utils.hooks.RemovableHandle]:
        def enter(*_: object) -> None:
            before[name] = counter.get_total_flops()

        def leave(_: nn.Module, args: tuple[Tensor, ...], kwargs: object, output: Tensor) -> None:
            if len(args) == 1 and not kwargs and args[0].shape == getattr(output, "shape", None):
                work[name] = counter.get_total_flops() - before[name]

        return [
            module.register_forward_pre_hook(enter),
            module.register_forward_hook(leave, with_kwargs=True),
        ]

    hooks = [hook for name, part in backbone.named_modules() if name for hook in watch(name, part)]
    with counter:
        backbone(torch.zeros(1, 3, size, size))
    for hook in hooks:
        hook.remove()
    return {name: flops / counter.get_total_flops() for name, flops in work.items() if flops}
