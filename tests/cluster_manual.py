"""Run by test_cluster.py in namespaces of its own: BUNDLE PHOTOS FOLDER.

It types the commands of docs/scaling.md. Another home folder stands in for another machine.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from tests.serve.helpers import wait_until

bundle, photos, folder = map(Path, sys.argv[1:])
manual = (Path(__file__).parents[1] / "docs/scaling.md").read_text()
manual = manual.replace("/shared/models/dcl", str(bundle)).replace("/shared/photos", str(photos))
_, head, other_node, serve, classify = re.findall(r"```sh\n(.*?)```", manual, re.S)
os.chdir(folder)
(elsewhere := folder / "home/.ray").mkdir(parents=True)


def typed(lines, home=None):
    """Whether they succeed, and what they print. Ray's daemons would keep a pipe open."""
    environment = os.environ | ({"HOME": str(home)} if home else {})
    with Path("printed").open("w") as file:
        shell = subprocess.run(["sh", "-ec", lines], env=environment, stdout=file, stderr=file)
    return shell.returncode == 0, Path("printed").read_text()


def succeeding(lines, home=None):
    succeeded, printed = typed(lines, home)
    assert succeeded, printed
    return printed


assert "No Ray cluster answers" in typed(classify)[1]
address = re.search(r"--address='(.+):6379'", succeeding(head))[1]
assert "do not share a token" in (printed := typed(classify, elsewhere.parent)[1]), printed
(elsewhere / "auth_token").write_text("another")
assert "do not share a token" in (printed := typed(classify, elsewhere.parent)[1]), printed

shutil.copy(Path.home() / ".ray/auth_token", elsewhere)
succeeding(other_node.replace("HEAD", address), elsewhere.parent)
succeeding(classify, elsewhere.parent)
paths = list(photos.rglob("*.jpg"))
assert len(Path("results.csv").read_text().splitlines()) == 1 + len(paths)

Path("key.txt").write_text("key")
with Path("log").open("w") as log:
    server = subprocess.Popen(["sh", "-c", f"exec {serve}"], stdout=log)
wait_until(lambda: server.poll() is not None or "Ready on" in Path("log").read_text(), 180)
with httpx.Client(
    base_url="http://127.0.0.1:8000", headers={"X-API-Key": "key"}, timeout=60, trust_env=False
) as http:
    upload, upgrade = paths[0].read_bytes(), {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert http.post("/classify", content=upload).status_code == 200
    assert http.post("/classify", content=upload, headers=upgrade).json()["code"] == "body_dropped"
server.terminate()
assert server.wait(120) == 0
