"""The server under test: its address, its model metadata, and blocking requests to it."""

import http.client
import re
import ssl
from collections.abc import Mapping
from contextlib import closing
from typing import Literal
from urllib.parse import urlsplit

import msgspec

from ctrserve.common.errors import UserError, format_value, truncate_text
from ctrserve.common.file_options import FileOptions
from ctrserve.features.schema import Column, DateOrder, DefaultValue, ParseAs

_SCORING_PATH = re.compile(
    r"(?P<prefix>.*)/(?P<api>v1(?=.*/score$)|v2(?=.*/infer$))/models/(?P<model>[^/]+)"
    r"(?:/versions/(?P<version>[0-9]{1,18}))?/(?:score|infer)"
)
_PRINTABLE_ASCII = re.compile(r"[!-~]*")
_TIMEOUT_SECONDS = 30


class Address:
    """An HTTP URL. Requests to it use no proxy and follow no redirect."""

    def __init__(self, url: str) -> None:
        try:
            url_parts = urlsplit(url)
            port = url_parts.port
            if url_parts.scheme not in ("http", "https") or not _PRINTABLE_ASCII.fullmatch(url):
                raise ValueError
            (url_parts.hostname or ".").encode("idna")
        except ValueError:
            raise UserError(
                f"{format_value(url)} is not a URL such as http://127.0.0.1:8000/..."
            ) from None
        if url_parts.username is not None:
            raise UserError(
                "a URL must not contain a user name or password; pass a key with --api-key"
            )
        self.url, self.path, self.authority = url, url_parts.path.rstrip("/"), url_parts.netloc
        self.ssl_context = ssl.create_default_context() if url_parts.scheme == "https" else None
        self.host, self.port = url_parts.hostname or "", port or (443 if self.ssl_context else 80)

    def fetch_content(
        self, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> bytes:
        """GET `path`, or POST `body` to it. Raise `UserError` unless the status is 200."""
        connection = http.client.HTTPConnection(self.host, self.port, _TIMEOUT_SECONDS)
        if self.ssl_context:
            connection = http.client.HTTPSConnection(
                self.host, self.port, timeout=_TIMEOUT_SECONDS, context=self.ssl_context
            )
        try:
            with closing(connection):
                connection.request("GET" if body is None else "POST", path, body, dict(headers))
                response = connection.getresponse()
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            reason = truncate_text(str(error).strip(), 120)
            raise UserError(
                f"no response from {self.authority} ({reason}); is the server running?"
            ) from None
        if response.status == 401:
            raise UserError(
                "the server requires its API key; set CTRSERVE_API_KEY or pass --api-key"
            )
        if response.status != 200:
            raise UserError(
                f"{self.authority}{path} returned {response.status}: {parse_error_message(content)}"
            )
        return content


def parse_error_message(body: bytes) -> str:
    """Return the message in an error response's `body`, as one printable line."""
    try:
        text = msgspec.json.decode(body, type=dict[str, str])["error"]
    except ValueError, KeyError:
        text = body[:200].decode(errors="replace")
    return truncate_text(
        " ".join("".join(c if c.isprintable() else " " for c in text).split()), 200
    )


class Feature(msgspec.Struct):
    name: str
    type: Literal["categorical", "numeric", "list"]
    context: bool
    optional: bool
    separator: str = ""
    max_length: int = 1
    is_vector: bool = False
    default: DefaultValue | None = None
    parse_as: ParseAs | None = None
    date_order: DateOrder | None = None

    def to_column(self) -> Column:
        return Column(
            self.name,
            self.type,
            self.optional,
            self.max_length,
            self.separator,
            trimmed=self.parse_as is not None,
            is_vector=self.is_vector,
            default=self.default,
            parse_as=self.parse_as,
            date_order=self.date_order,
        )


class ModelVersion(msgspec.Struct):
    version: int
    kind: str
    precision: str
    device: str
    features: list[Feature]


class _ModelMetadata(ModelVersion):
    by_version: list[ModelVersion]
    label: str | None = None
    file_columns: list[str] = []
    file_options: FileOptions = FileOptions()


class Target:
    """A scoring URL of either API, with the server's metadata for its model."""

    def __init__(self, url: str, api_key: str) -> None:
        self.address = Address(url)
        if not (match := _SCORING_PATH.fullmatch(self.address.path)):
            raise UserError(
                "the URL must end in /v1/models/NAME/score or /v2/models/NAME/infer,"
                f" got {format_value(url)}"
            )
        if not (api_key.isascii() and api_key.isprintable()):
            raise UserError("--api-key must contain only printable ASCII characters")
        self.api_version, self.model_name = match["api"], match["model"]
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.metrics_url = (
            f"{url.partition(':')[0]}://{self.address.authority}{match['prefix']}/metrics"
        )
        path = f"{match['prefix']}/v1/models/{self.model_name}"
        try:
            model = msgspec.json.decode(
                self.address.fetch_content(path, self.headers), type=_ModelMetadata
            )
        except ValueError:
            raise UserError(f"{self.address.authority}{path} is not a ctrserve model") from None
        self.label, self.file_columns = model.label, model.file_columns
        self.file_options = model.file_options
        version_number = int(match["version"] or model.version)
        versions = {version.version: version for version in model.by_version}
        if version_number not in versions:
            raise UserError(f"version {version_number} of {self.model_name} is not loaded")
        self.model = versions[version_number]
