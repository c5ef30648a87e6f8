"""The private APIs of uvicorn that service/http/ relies on."""

import asyncio
import inspect
import re
from operator import attrgetter
from pkgutil import resolve_name
from unittest.mock import Mock

import pytest
import uvicorn

PROTOCOL_MODULE = "uvicorn.protocols.http.httptools_impl"

# The methods that `Connection` overrides, and their parameters after `self`.
OVERRIDDEN_METHODS = {
    "connection_made": ["transport"],
    "connection_lost": ["exc"],
    "data_received": ["data"],
    "eof_received": [],
    "pause_writing": [],
    "resume_writing": [],
    "on_message_begin": [],
    "on_header": ["name", "value"],
    "on_headers_complete": [],
    "on_body": ["body"],
    "on_message_complete": [],
    "on_response_complete": [],
}
PROTOCOL_ATTRIBUTES = [
    "app_state",
    "cycle.disconnected",
    "cycle.keep_alive",
    "cycle.message_event.set",
    "cycle.response_complete",
    "cycle.response_started",
    "cycle.transport",
    "expect_100_continue",
    "flow._transport",
    "flow.pause_reading",
    "flow.resume_reading",
    "flow.write_paused",
    "headers",
    "loop",
    "parser.feed_data",
    "pipeline",
    "transport",
    "url",
]
SERVER_ATTRIBUTES = [
    "config.get_loop_factory",
    "config.timeout_lame_duck",
    "server_state.connections",
    "should_exit",
    "started",
]


def format_failure(change):
    return (
        f"uvicorn {uvicorn.__version__} {change}. Adapt service/http/ and this test,"
        " or restore uvicorn's previous version range in pyproject.toml."
    )


def get_protocol_attribute(path):
    try:
        return resolve_name(f"{PROTOCOL_MODULE}:{path}")
    except ImportError, AttributeError:
        pytest.fail(format_failure(f"has no {PROTOCOL_MODULE}.{path}"), pytrace=False)


def assert_has_attributes(instance, paths):
    for path in paths:
        try:
            attrgetter(path)(instance)
        except AttributeError:
            pytest.fail(format_failure(f"has no {type(instance).__name__}.{path}"), pytrace=False)


def create_server():
    async def run_stub_app(scope, receive, send):
        pass

    return uvicorn.Server(uvicorn.Config(run_stub_app, ws="none", log_config=None))


@pytest.mark.parametrize(("name", "expected"), OVERRIDDEN_METHODS.items())
def test_overridden_method_keeps_its_signature(name, expected):
    method = get_protocol_attribute(f"HttpToolsProtocol.{name}")
    parameters = list(inspect.signature(method).parameters)[1:]
    assert parameters == expected, format_failure(f"changed {name}'s parameters to {parameters}")
    assert not inspect.iscoroutinefunction(method), format_failure(f"made {name} a coroutine")


def test_connection_overrides_only_listed_methods():
    protocol_class = get_protocol_attribute("HttpToolsProtocol")
    from ctrserve.service.http.connection import BufferedProtocol, Connection

    members = vars(BufferedProtocol) | vars(Connection)
    methods = {name for name, value in members.items() if inspect.isfunction(value)}
    unlisted = {name for name in methods - OVERRIDDEN_METHODS.keys() if not name.startswith("__")}
    collisions = sorted(unlisted.intersection(dir(protocol_class)))
    assert not collisions, format_failure(f"defines {collisions}, which Connection overrides")


def test_server_has_used_attributes():
    assert_has_attributes(create_server(), SERVER_ATTRIBUTES)


def test_protocol_has_used_attributes_after_request_head():
    protocol_class, server = get_protocol_attribute("HttpToolsProtocol"), create_server()

    async def receive_request_head():
        protocol = protocol_class(server.config, server.server_state, {})
        protocol.connection_made(Mock(**{"get_extra_info.return_value": None}))
        protocol.data_received(b"POST /a HTTP/1.1\r\nHost: b\r\nExpect: 100-continue\r\n\r\n")
        return protocol

    protocol = asyncio.run(receive_request_head())
    assert_has_attributes(protocol, PROTOCOL_ATTRIBUTES)
    parsed_head = protocol.url, protocol.headers[0], protocol.expect_100_continue
    expected = b"/a", (b"host", b"b"), True
    assert parsed_head == expected, format_failure(f"stores a request head as {parsed_head}")
    assert protocol in server.server_state.connections, format_failure("tracks no connections")


def test_fast_path_cycle_has_every_attribute_that_uvicorn_accesses():
    source = inspect.getsource(get_protocol_attribute("HttpToolsProtocol"))
    from ctrserve.service.http.fast_path import FastPathCycle

    # `on_body` and `on_message_complete` use `body` and `more_body`, but not on the fast path.
    accessed = set(re.findall(r"(?:self\.|existing_)cycle\.(\w+)", source)) - {"body", "more_body"}
    assert accessed, format_failure("does not keep the current request in `self.cycle`")
    missing = sorted(accessed.difference(dir(FastPathCycle)))
    assert not missing, format_failure(f"accesses {missing}, which FastPathCycle lacks")
