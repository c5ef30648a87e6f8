"""The server's settings, validated once for `serve` and `create_app` alike."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from ctrserve.common.errors import UserError, format_suggestion, format_value
from ctrserve.runtime.devices import Device

VARIABLE_PREFIX = "CTRSERVE_"
BOOLEAN_TYPES = (bool, bool | None)


class Settings(BaseSettings):
    """Each field is also a flag of `serve`, a keyword of `create_app` and a variable."""

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(8000, ge=0, le=65_535, description="the port; 0 selects a free one")
    workers: int = Field(0, ge=0, description="processes; 0 is one for each usable CPU")
    threads: int = Field(1, ge=1, description="ONNX Runtime threads in each worker")
    device: Device = Field("cpu", description="cpu or cuda")
    cuda_graphs: bool | None = Field(None, description="use CUDA graphs (default: on CUDA)")
    ignore: Annotated[tuple[str, ...], NoDecode] = Field(
        (), description="input names to accept and not use, separated by commas"
    )
    api_key: str = Field(
        "", repr=False, description="a key that clients must send; prefer the variable"
    )
    public_metrics: bool = Field(False, description="serve /metrics without the API key")
    max_body_mb: float = Field(32.0, ge=0.001, description="the maximum request body, in MiB")
    max_rows: int = Field(100_000, ge=1, description="the maximum row count of a request")
    max_queue_rows: int = Field(65_536, ge=1, description="queued rows at which a worker sends 429")
    max_queue_ms: float = Field(250.0, ge=0.001, description="the expected wait at which it does")
    memory_budget_mb: float = Field(72.0, ge=0.001, description="a worker's MiB for its requests")
    receive_seconds: float = Field(30.0, ge=0.001, description="the timeout for sending a request")
    drain_seconds: float = Field(1.0, ge=0, description="how long to serve, unready, after SIGTERM")
    shutdown_seconds: float = Field(30.0, ge=0, description="then, the timeout for accepted work")
    poll_seconds: float = Field(0.25, ge=0.001, description="the interval between store scans")

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_number(cls, value: object, field: ValidationInfo) -> object:
        if (
            isinstance(value, bool)
            and cls.model_fields[field.field_name or ""].annotation not in BOOLEAN_TYPES
        ):
            raise ValueError("must not be true or false")
        return value

    @field_validator("ignore", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        if isinstance(names, str):
            return tuple(filter(None, map(str.strip, names.split(","))))
        return names

    @field_validator("api_key")
    @classmethod
    def _strip_api_key(cls, api_key: str) -> str:
        """A secret read from a file often ends with a newline, which no header can carry."""
        if api_key and not (api_key.strip() and api_key.strip().isprintable()):
            raise ValueError("must be printable characters, and not only spaces")
        return api_key.strip()

    @field_validator("cuda_graphs")
    @classmethod
    def _require_cuda(cls, cuda_graphs: bool | None, field: ValidationInfo) -> bool | None:
        if cuda_graphs and field.data.get("device") == "cpu":
            raise ValueError("CUDA graphs need the device cuda")
        return cuda_graphs


def load_settings(
    arguments: Mapping[str, Any], format_name: Callable[[str], str] = str
) -> Settings:
    """Return the settings from `arguments`, then from the environment, then from the defaults.

    `format_name` gives a field's name as the source of `arguments` spells it, for error messages.
    """
    for name in arguments.keys() - Settings.model_fields.keys():
        raise UserError(f"{name} is not a setting{format_suggestion(name, Settings.model_fields)}")
    try:
        return Settings(**arguments)
    except ValidationError as error:
        messages = []
        for details in error.errors():
            name = str(details["loc"][0])
            source = format_name(name) if name in arguments else VARIABLE_PREFIX + name.upper()
            reason = details["msg"].removeprefix("Value error, ").replace("Input should", "must")
            received = "" if name == "api_key" else f", got {format_value(details['input'])}"
            messages.append(f"{source}: {reason}{received}")
        raise UserError("; ".join(messages)) from None
