"""Schemathesis sends what the server's own OpenAPI document allows, and what it forbids."""

import subprocess
import sys

import pytest

from fgvc_bench.harness.serving import running_server

CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,negative_data_rejection,unsupported_method"
)


@pytest.mark.slow
def test_no_generated_request_gets_a_server_error_or_an_undocumented_answer(bundle_of, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.name" = "pci"\n'
        "[checks.negative_data_rejection]\nexpected-statuses = ['4xx']\n"
    )
    with running_server(bundle_of("pci").folder, "--runtime", "cpu") as server:
        words = ["run", f"{server.url}/openapi.json", "--checks", CHECKS, "--seed", "0"]
        words += ["--max-examples", "15", "--phases", "coverage,fuzzing"]
        result = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *words],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.log.read_text().count('"route": "/classify/pair"') > 15
