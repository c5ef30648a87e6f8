"""Run the demo and send it the documented requests."""

import json
import os
import re
import signal
import subprocess

import httpx
import pytest

from tests.support.manual import extract_code_blocks
from tests.support.servers import CTRSERVE_COMMAND


def run_shell(command):
    env = os.environ | {"no_proxy": "*"}
    result = subprocess.run(["bash", "-ec", command], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def demo_output(tmp_path_factory):
    """Start the demo and yield its stdout."""
    directory = tmp_path_factory.mktemp("demo")
    env = os.environ | {"TMPDIR": str(directory)}
    command = [*CTRSERVE_COMMAND, "demo", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            output = ""
            while "Ctrl-C" not in output:
                line = process.stdout.readline()
                assert line, "the demo exited before it was ready"
                output += line
            yield output
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert not list(directory.glob("ctrserve-*"))


def substitute_demo_address(demo_output, code):
    return code.replace("127.0.0.1:8000", re.search(r"http://([\d.:]+)", demo_output)[1])


def test_demo_prints_synthetic_data_notice_and_valid_curl_command(demo_output):
    assert "synthetic" in demo_output
    response = json.loads(run_shell(re.search(r"^curl .*", demo_output, re.MULTILINE)[0]))
    assert (response["model"], response["version"], len(response["scores"])) == ("demo", 1, 2)


@pytest.mark.parametrize("page", ["README.md", "docs/http-api.md"])
def test_curl_examples_return_scores(demo_output, page):
    examples = [block for block in extract_code_blocks(page, "sh") if block.startswith("curl")]
    assert examples
    for example in examples:
        assert json.loads(run_shell(substitute_demo_address(demo_output, example)))["scores"]


def test_python_examples_return_equal_responses(demo_output):
    namespace = {}
    responses = []
    for example in extract_code_blocks("docs/http-api.md", "python"):
        if "httpx" in example:
            exec(substitute_demo_address(demo_output, example), namespace)
            responses.append(namespace["response"].json())
    namespace["client"].close()
    assert len(responses) == 2
    assert responses[0] == responses[1]
    assert httpx.get(
        substitute_demo_address(demo_output, "http://127.0.0.1:8000/docs"), trust_env=False
    ).is_success


def test_open_inference_examples_return_equal_scores(demo_output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = "docs/open-inference-protocol.md"
    curl_scores = json.loads(
        run_shell(substitute_demo_address(demo_output, extract_code_blocks(page, "sh")[0]))
    )["outputs"][0]["data"]
    triton_example, httpx_example = extract_code_blocks(page, "python")
    exec(substitute_demo_address(demo_output, triton_example), {})
    output = capsys.readouterr().out.strip("[]\n").split()
    assert list(map(float, output)) == pytest.approx(curl_scores, abs=1e-6)
    exec(substitute_demo_address(demo_output, httpx_example), {})
    assert capsys.readouterr().out == f"1 {curl_scores}\n"
