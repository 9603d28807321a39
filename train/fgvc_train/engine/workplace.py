"""What training runs on. None of it belongs to a run, which may go on elsewhere."""

from typing import NamedTuple

from fgvc_train.engine.device import Device
from fgvc_train.engine.distributed import Team


class Workplace(NamedTuple):
    device: Device
    team: Team = Team()
    # The passes in which each process goes through its share of a batch.
    accumulate: int = 1

    @property
    def slices(self) -> int:
        return self.team.size * self.accumulate
