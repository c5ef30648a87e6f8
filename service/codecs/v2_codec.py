"""The codec for Open Inference Protocol requests and responses, with JSON or binary tensors."""

from typing import Annotated, Any

import msgspec

from ctrserve.common.errors import format_value, truncate_text
from ctrserve.features.base_scorer import Scores
from ctrserve.service.codecs.base import (
    DecodedRequest,
    EncodedResponse,
    encode_json,
    select_top_indices,
)
from ctrserve.service.codecs.json_syntax import NON_FINITE_MESSAGE, PIECE_BYTES, check_json_syntax
from ctrserve.service.codecs.request_schema import TopK
from ctrserve.service.codecs.v2_envelope import extract_envelope
from ctrserve.service.codecs.v2_inputs import InputTensor, parse_inputs
from ctrserve.service.errors import MalformedRequestError
from ctrserve.service.settings import Settings
from ctrserve.service.versions.loaded_version import LoadedVersion

SCORES_OUTPUT, _INDICES_OUTPUT = "scores", "indices"

_OUTPUT_TYPES = {SCORES_OUTPUT: ("FP32", "<f4"), _INDICES_OUTPUT: ("INT64", "<i8")}


class _Parameters(msgspec.Struct, frozen=True, gc=False):
    timeout: Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)] = 0  # in microseconds; 0 disables it
    top_k: TopK = None
    binary_data_output: bool = False


class _OutputParameters(msgspec.Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    binary_data: bool | None = None


class _Output(msgspec.Struct, gc=False):
    name: str
    parameters: _OutputParameters | None = None


class _Options(msgspec.Struct, gc=False, kw_only=True):
    parameters: _Parameters | None = None


class _Request(_Options, gc=False):
    inputs: Annotated[list[InputTensor], msgspec.Meta(min_length=1)]
    outputs: list[_Output] | None = None
    id: Annotated[str, msgspec.Meta(max_length=1024)] | None = None


_DEFAULT_PARAMETERS = _Parameters()
_decode_json = msgspec.json.Decoder(_Request).decode


class V2Codec:
    """One instance per request. `json_length` is None if the entire body is JSON."""

    def __init__(self, json_length: int | None) -> None:
        self._json_length = json_length

    def decode_request(
        self, body: bytes, version: LoadedVersion, settings: Settings
    ) -> DecodedRequest:
        if (self._json_length or 0) > len(body):
            raise MalformedRequestError(
                f"the declared JSON length of {self._json_length} bytes exceeds"
                f" the body size of {len(body)} bytes"
            )
        text = body[: self._json_length]
        check_json_syntax(text)
        try:
            request = _decode_json(
                extract_envelope(text, _Request.__struct_fields__, InputTensor.__struct_fields__)
            )
        except msgspec.ValidationError as error:
            raise MalformedRequestError(
                f"not an inference request: {truncate_text(str(error), 160)}"
            ) from None
        except msgspec.DecodeError:  # the text has passed the syntax check
            raise MalformedRequestError(NON_FINITE_MESSAGE) from None
        request_id = b"" if request.id is None else b',"id":%b' % encode_json(request.id)
        parameters = request.parameters or _DEFAULT_PARAMETERS
        codec_state = request_id, _select_outputs(request.outputs, parameters)
        parsed_values = parse_inputs(
            request.inputs, body, len(text), version.parser, settings.max_rows
        )
        return DecodedRequest(
            parsed_values, "inputs", _get_timeout_ms(parameters), parameters.top_k, codec_state
        )

    def peek_timeout_ms(self, body: bytes) -> float | None:
        if min(len(body), self._json_length or len(body)) > PIECE_BYTES:
            return None
        try:
            options = msgspec.json.decode(body[: self._json_length], type=_Options)
        except ValueError, RecursionError:
            return None
        return _get_timeout_ms(options.parameters or _DEFAULT_PARAMETERS)

    def encode_response(
        self, request: DecodedRequest, scores: Scores, version: LoadedVersion
    ) -> EncodedResponse:
        request_id, binary_by_output = request.codec_state
        arrays: dict[str, Any] = {SCORES_OUTPUT: scores}
        if request.top_k is not None:
            indices = select_top_indices(scores, request.top_k)
            arrays = {SCORES_OUTPUT: scores[indices], _INDICES_OUTPUT: indices}
        outputs, tensors = [], []
        for name, is_binary in binary_by_output.items():
            values, (datatype, dtype) = arrays[name], _OUTPUT_TYPES[name]
            output = {"name": name, "datatype": datatype, "shape": values.shape}
            if is_binary:
                tensors.append(values.astype(dtype).tobytes())
                output["parameters"] = {"binary_data_size": len(tensors[-1])}
            else:
                output["data"] = values.tolist()
            outputs.append(output)
        prefix = version.get_or_create(_encode_response_prefix)
        body = b'%b%b,"outputs":%b}' % (prefix, request_id, encode_json(outputs))
        if tensors:
            return EncodedResponse(b"".join([body, *tensors]), len(body))
        return EncodedResponse(body)


def _get_timeout_ms(parameters: _Parameters) -> float | None:
    return parameters.timeout / 1000 or None


def _select_outputs(outputs: list[_Output] | None, parameters: _Parameters) -> dict[str, bool]:
    """Return the name of each requested output, mapped to whether it is sent as binary data."""
    names = (SCORES_OUTPUT,) if parameters.top_k is None else (SCORES_OUTPUT, _INDICES_OUTPUT)
    if not outputs:
        return dict.fromkeys(names, parameters.binary_data_output)
    binary_by_output = {}
    for output in outputs:
        if output.name not in names:
            raise MalformedRequestError(
                f"unknown output {format_value(output.name)}; expected {SCORES_OUTPUT} or,"
                f" with the parameter top_k, {_INDICES_OUTPUT}"
            )
        binary_data = None if output.parameters is None else output.parameters.binary_data
        binary_by_output[output.name] = (
            parameters.binary_data_output if binary_data is None else binary_data
        )
    return binary_by_output


def _encode_response_prefix(version: LoadedVersion) -> bytes:
    return encode_json({"model_name": version.name, "model_version": str(version.number)})[:-1]
