"""Schemathesis against the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path


def test_generated_requests_cause_no_server_error_or_undocumented_response(ads_server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{ads_server.url}/openapi.json",
    ]
    command += [
        "--checks",
        checks,
        "--seed",
        "1",
        "--max-examples",
        "25",
        "--request-timeout",
        "60",
    ]
    command += ["--phases", "examples,fuzzing", "--suppress-health-check", "all", "--no-color"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-4000:]
    assert "could not be decoded" not in ads_server.read_log()
