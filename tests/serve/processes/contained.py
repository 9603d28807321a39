"""`fgvc-serve` with the folder $GROUP as a stand-in for its control group."""

import os
from pathlib import Path

from fgvc._support import machine
from fgvc_serve import cli

if __name__ == "__main__":
    machine._GROUPS = Path(os.environ["GROUP"])
    machine._MEMBERSHIPS = machine._GROUPS / "memberships"
    machine._MEMBERSHIPS.write_text("0::/\n")
    cli.main()
