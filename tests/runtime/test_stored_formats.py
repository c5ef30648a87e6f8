"""Format numbers, migrations and the manifest's own checksum."""

import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrserve import Scorer, UserError
from ctrserve.common.stored_format import StoredFormat
from ctrserve.models.run import Run
from ctrserve.runtime.store.bundle import BundleError, read_manifest, write_manifest
from ctrserve.runtime.store.manifest_checksum import has_valid_checksum
from ctrserve.runtime.store.routing import Route, read_route, write_route

FORMAT_1 = Path(__file__).parents[1] / "format-1"
FP32_DIGEST = "5a116d0688400442f3ba4c38e3c17ced262265ad9dd01c54331723c23f9afa91"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=10,
)


class Timeout(msgspec.Struct):
    milliseconds: int


TIMEOUT_FORMAT = StoredFormat(
    Timeout,
    [
        lambda fields: {"seconds": 60 * fields["minutes"]},
        lambda fields: {"milliseconds": 1000 * fields["seconds"]},
    ],
)


@pytest.fixture(params=[1, 2], ids="format-{}".format)
def bundle(request, tmp_path):
    directory = shutil.copytree(FORMAT_1 / "fp32", tmp_path / "bundle")
    if request.param == 2:
        write_manifest(directory, read_manifest(directory))
    return directory


@pytest.mark.parametrize(
    "data",
    [
        b'{"format": 1, "minutes": 2}',
        b'{"format": 2, "seconds": 120}',
        b'{"format": 3, "milliseconds": 120000}',
    ],
)
def test_decode_record_applies_remaining_migrations_in_order(data):
    assert TIMEOUT_FORMAT.decode_record(data, Path("a.json")) == Timeout(120_000)


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b'{"format": 4}', "is in format 4, and this ctrserve reads up to format 3; upgrade"),
        (b'{"format": 0}', "is damaged: format must be a positive integer, got 0"),
        (b'{"format": true}', "is damaged: format must be a positive integer"),
        (b'{"format": "1"}', "is damaged: format must be a positive integer"),
        (b'{"milliseconds": 1}', "is damaged: format must be a positive integer"),
        (b'{"format": 1}', "is damaged: missing key 'minutes'"),
        (b'{"format": 1, "minutes": null}', "is damaged"),
        (b'{"format": 3, "milliseconds": "x"}', "is damaged: Expected `int`"),
        (b"[]", "is damaged: Expected `object`"),
        (b"", "is damaged"),
    ],
)
def test_decode_record_rejects_newer_or_invalid_data(data, expected_message):
    with pytest.raises(UserError, match=f"a.json {expected_message}"):
        TIMEOUT_FORMAT.decode_record(data, Path("a.json"))


def test_format_1_manifest_keeps_its_digest_and_fields():
    manifest = read_manifest(FORMAT_1 / "fp32")
    assert manifest.digest == FP32_DIGEST
    expected = json.loads((FORMAT_1 / "fp32" / "manifest.json").read_bytes())
    fields = json.loads(msgspec.json.encode(manifest))
    for key in expected.keys() - {"format", "schema"}:  # the schema gains its default values
        assert fields[key] == expected[key]


@given(JSON_VALUES)
def test_format_1_checksum_matches_released_writer(value):
    fields = msgspec.json.decode(msgspec.json.encode({"value": value, "checksums": {"a": "b"}}))
    checksum = hashlib.sha256(msgspec.json.encode(fields, order="sorted")).hexdigest()
    fields["checksums"]["manifest.json"] = checksum
    assert has_valid_checksum(msgspec.json.format(msgspec.json.encode(fields)), 1)


def test_manifest_verification_does_not_use_the_encoder(bundle, monkeypatch):
    expected = read_manifest(bundle)
    monkeypatch.setattr(msgspec.json, "encode", None)
    assert read_manifest(bundle) == expected


def test_format_2_digest_is_sha256_of_file_with_zeroed_checksum(tmp_path):
    bundle = shutil.copytree(FORMAT_1 / "fp32", tmp_path / "bundle")
    write_manifest(bundle, read_manifest(bundle))
    data, digest = (bundle / "manifest.json").read_bytes(), Scorer(bundle).manifest.digest
    assert json.loads(data)["format"] == 2
    assert hashlib.sha256(data.replace(digest.encode(), b"0" * 64)).hexdigest() == digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"held": false', '"held": true'),
        ('"held": false', '"held": false, "extra": 1'),
        ('"held": false,', ""),
        ('"size": 52', '"size": 53'),
        ('"model.onnx": "7', '"model.onnx": "8'),
        ('"manifest.json": "', '"manifest.json": "0'),
        ('"manifest.json"', '"other.json"'),
        ('"checksums"', '"other"'),
    ],
)
def test_read_manifest_detects_edit(bundle, old, new):
    path = bundle / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BundleError, match="has changed since export"):
        read_manifest(bundle)


def test_read_manifest_detects_edited_format_number(bundle):
    path = bundle / "manifest.json"
    number = json.loads(path.read_bytes())["format"]
    path.write_text(path.read_text().replace(f'"format": {number}', f'"format": {3 - number}'))
    with pytest.raises(BundleError, match="has changed since export"):
        read_manifest(bundle)


def test_format_1_run_is_migrated_and_saved_in_format_2(tmp_path):
    path = shutil.copytree(FORMAT_1 / "run", tmp_path / "old") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"sample_is_made_up": True}))
    Run.load(tmp_path / "old").save(tmp_path / "new")
    assert json.loads((tmp_path / "new" / "run.json").read_bytes())["format"] == 2
    assert Run.load(tmp_path / "new").sample_is_synthetic
    path.write_text('{"format": 3}')
    with pytest.raises(UserError, match="upgrade ctrserve"):
        Run.load(tmp_path / "old")


def test_route_is_written_without_format_number(tmp_path):
    write_route(tmp_path, Route(pin=3))
    assert json.loads((tmp_path / "route.json").read_bytes()) == {"pin": 3}
    assert read_route(tmp_path) == Route(pin=3)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [('{"format": 2, "a": 1}', "upgrade ctrserve"), ('{"pinn": 1}', "is damaged.*--pin N")],
)
def test_read_route_rejects_newer_or_invalid_file(tmp_path, text, expected_message):
    (tmp_path / "route.json").write_text(text)
    with pytest.raises(UserError, match=expected_message):
        read_route(tmp_path)
