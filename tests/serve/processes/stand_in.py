"""`fgvc-serve` with a stand-in around each real runtime, steered through a folder's files.

While `hold` exists it waits, and while `broken` exists it fails. `runs` gets a byte for each image.
"""

import os
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from fgvc_serve.processes import listening

# In the workers too, which import this file.
listening.KEEP_ALIVE_SECONDS = 4

if __name__ == "__main__":
    from fgvc.runtimes.cpu import CpuRuntime
    from fgvc_serve import cli

    folder, real = Path(os.environ["STAND_IN"]), CpuRuntime._run

    def run(self, inputs):
        with (folder / "runs").open("ab") as file:
            file.write(b"." * len(inputs[0]))
        while (folder / "hold").exists():
            time.sleep(0.005)
        if (folder / "broken").exists():
            raise RuntimeError("secret detail")
        return real(self, inputs)

    CpuRuntime._run = run
    limits = cli.Limits
    cli.Limits = partial(limits, upload_stall=2)
    vars(cli.Limits).update(asdict(limits()))
    cli.main()
