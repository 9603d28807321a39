import re
from pathlib import Path

import pytest
from typer.main import get_command

from fgvc._support.command import application
from fgvc_serve.cli import serve_command
from tests.support import command


@pytest.mark.parametrize(("host", "key"), [("0.0.0.0", None), ("", None), ("127.0.0.1", " ")])
def test_it_does_not_start_off_loopback_without_a_key_or_with_an_empty_one(host, key, monkeypatch):
    if key:
        monkeypatch.setenv("FGVC_API_KEY", key)
    result = command("serve", "never-opened", "--host", host)
    assert result.returncode == 1
    assert "FGVC_API_KEY" in result.stderr


def test_the_table_of_options_lists_exactly_the_commands_flags():
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    first_column = " ".join(re.findall(r"^\| (`--.*?) \|", page, re.MULTILINE))
    options = get_command(application(serve_command)).params[1:]
    # A switch that is on by default is listed by the flag that turns it off.
    flags = {(p.secondary_opts if p.default is True else p.opts)[0] for p in options}
    assert set(re.findall(r"`(--[\w-]+)`", first_column)) == flags
