"""The JSON kernels, compared with decoding to Python objects."""

import json
import random
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest

from ctrserve.common.errors import FeatureError
from ctrserve.service.codecs import json_syntax
from ctrserve.service.codecs.json_reader import JsonReader
from ctrserve.service.errors import MalformedRequestError
from tests.support.json_bodies import BodyGenerator
from tests.support.object_path import PARSER, check_v1_body, check_v2_body

READER = JsonReader(PARSER)


@pytest.mark.parametrize("api", ["v1", "v2"])
def test_kernel_and_object_path_agree_on_values_and_errors(api):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(1500):
        generator = BodyGenerator(rng, rng.choice([0, 0.01, 0.05]))
        body = generator.make_v1_body() if api == "v1" else generator.make_v2_body()
        if rng.random() < 0.2:
            body = generator.corrupt_body(body)
        outcomes[check_v1_body(body, READER) if api == "v1" else check_v2_body(body)] += 1
    assert min(outcomes[None], outcomes[FeatureError], outcomes[MalformedRequestError]) > 20


def test_invalid_context_is_reported_before_unequal_columns():
    body = b'{"columns":{"id":[1],"price":[]},"context":{"tags":{}}}'
    assert check_v1_body(body, READER) is FeatureError


def test_numbers_are_correctly_rounded():
    rng = random.Random(0)
    literals = [BodyGenerator(rng, 0).make_number() for _ in range(30_000)]
    for _ in range(10_000):  # the 17 and 18 digits that are closest to a tie
        value = rng.uniform(1, 10) * 10.0 ** rng.randint(-5, 17)
        tie = (Decimal(value) + Decimal(np.nextafter(value, np.inf))) / 2
        literals += [f"{tie:.16e}", f"{tie:.17e}"]
    literals += ["5e-324", "0." + "0" * 5000 + "1e5001", "1e-" + "9" * 30, "0e" + "9" * 30]
    body = f'{{"context":{{"id":1}},"columns":{{"price":[{",".join(literals)}]}}}}'.encode()
    prices = READER.read_request(body, len(literals)).parsed_values[:, 1].view(np.float64)
    assert prices.tolist() == [float(literal) for literal in literals]


def test_text_that_is_checked_in_pieces_is_valid_only_if_it_is_valid_whole(monkeypatch):
    def get_syntax_error(body, piece_bytes):
        monkeypatch.setattr(json_syntax, "PIECE_BYTES", piece_bytes)
        try:
            json_syntax.check_json_syntax(body)
        except MalformedRequestError as error:
            return str(error)

    rng = random.Random(0)
    generator = BodyGenerator(rng, 0.02)
    for _ in range(600):
        body = generator.corrupt_body(generator.make_v1_body())
        assert get_syntax_error(body, rng.randint(4, 40)) == get_syntax_error(body, 2**20), body


@pytest.mark.parametrize(
    ("body", "location"),
    [
        ('{"rows":[7],"rows":[]}', "rows[0]: expected object"),
        ('{"rows":[],"\\u0072ows":[]}', "rows: this key is repeated"),
        ('{"top_k":null,"rows":[],"top_k":1}', "top_k: this key is repeated"),
        ('{"rows":[{},{"id":1,"id":2}]}', "rows[1].id: this key is repeated"),
        ('{"context":{"tags":[[]],"tags":[]},"rows":[]}', "context.tags: this key is repeated"),
        ('{"columns":{"id":null,"id":[]}}', "columns.id: this key is repeated"),
    ],
)
def test_repeated_key_is_rejected(body, location):
    with pytest.raises(MalformedRequestError) as error:
        READER.read_request(body.encode(), 10)
    assert str(error.value).startswith(location)


def test_bare_nan_is_missing():
    def parse_row(value):
        body = json.dumps({"rows": [{"id": value, "price": value, "tags": [value, "a"]}]})
        return READER.read_request(body.encode(), 1).parsed_values.tolist()

    assert parse_row(float("nan")) == parse_row(None)
