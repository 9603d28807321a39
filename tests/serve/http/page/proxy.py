"""A real nginx on loopback, set up as docs/page.md says."""

import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.serve.helpers import wait_until
from tests.serve.http.page.helpers import free_port, program

_DOCS = Path(__file__).parents[4] / "docs/page.md"


def location(port, prefix="birds"):
    (block,) = re.findall(r"```nginx\n(.+?)```", _DOCS.read_text(), re.DOTALL)
    return block.replace(":8000", f":{port}").replace("/birds/", f"/{prefix}/")


@contextmanager
def nginx(*directives):
    """Gives its address. `directives` go into its `server` block."""
    path, port = program("nginx"), free_port()
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    with TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                server {{ listen 127.0.0.1:{port}; {" ".join(directives)} }}
            }}""")

        def listens():
            assert process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        with subprocess.Popen([path, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                wait_until(listens)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.terminate()
