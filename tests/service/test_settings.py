"""One settings object for `serve` and `create_app`."""

import asyncio
import shutil

import httpx
import pytest

from ctrserve import UserError, create_app
from ctrserve.cli import main
from ctrserve.service.settings import load_settings
from tests.support.manual import CHECKOUT


@pytest.fixture
def store(tmp_path):
    shutil.copytree(CHECKOUT / "tests/format-1/fp32", tmp_path / "ads/1")
    return tmp_path


def test_create_app_requires_the_api_key_from_the_environment(store, monkeypatch):
    monkeypatch.setenv("CTRSERVE_API_KEY", "s3cret\n")
    transport = httpx.ASGITransport(create_app(store))

    async def fetch_status(headers):
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            response = await client.post("/v1/models/ads/score", json={"rows": []}, headers=headers)
        return response.status_code

    assert asyncio.run(fetch_status({})) == 401
    assert asyncio.run(fetch_status({"x-api-key": "s3cret"})) == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_rows", -5),
        ("max_rows", 1.5),
        ("max_rows", True),
        ("max_body_mb", float("nan")),
        ("poll_seconds", float("inf")),
        ("port", 65_536),
        ("device", "tpu"),
        ("cuda_graphs", True),
        ("ignore", [1]),
        ("api_key", " "),
        ("api_key", None),
        ("max_row", 5),
        ("_env_file", "settings.env"),
    ],
)
def test_create_app_rejects_an_invalid_keyword_by_name(store, name, value):
    with pytest.raises(UserError, match=f"^{name}"):
        create_app(store, **{name: value})


def test_serve_errors_name_the_flag_or_variable_that_gave_the_value(store, monkeypatch, capsys):
    monkeypatch.setenv("CTRSERVE_PORT", "tcp://10.0.0.1:80")
    monkeypatch.setenv("CTRSERVE_MAX_ROWS", "many")
    assert main(["serve", str(store), "--max-rows", "0"]) == 1
    port_message, rows_message = capsys.readouterr().err.split("; ")
    assert port_message.startswith("ctrserve: CTRSERVE_PORT: must be a valid integer")
    assert rows_message == '--max-rows: must be greater than or equal to 1, got "0"\n'


def test_arguments_override_variables_and_empty_variables_are_unset(monkeypatch):
    for name, value in {"MAX_ROWS": "7", "THREADS": "3", "PORT": "", "IGNORE": "a, b,"}.items():
        monkeypatch.setenv(f"CTRSERVE_{name}", value)
    settings = load_settings({"threads": 2})
    assert (settings.max_rows, settings.threads, settings.port) == (7, 2, 8000)
    assert settings.ignore == ("a", "b")


def test_api_key_appears_in_no_error_or_repr():
    assert "s3cret" not in repr(load_settings({"api_key": "s3cret"}))
    with pytest.raises(UserError) as caught:
        load_settings({"api_key": "s3cret\0"})
    assert "s3cret" not in str(caught.value)
