"""Tests of the validation error parser against the messages of the installed msgspec."""

from typing import Annotated, Literal

import msgspec
import pytest

from ctrserve.common.validation import ValidationDetails, parse_validation_error


class Circle(msgspec.Struct, tag="circle", forbid_unknown_fields=True):
    radius: Annotated[int, msgspec.Meta(ge=1)]


class Point(msgspec.Struct, tag="point"):
    pass


class Document(msgspec.Struct, forbid_unknown_fields=True, rename={"price": "price$"}):
    shapes: list[Circle | Point] = []
    color: Literal["red", "blue"] = "red"
    counts: dict[str, int] = {}
    price: float = 0.0


def get_validation_error(document):
    with pytest.raises(msgspec.ValidationError) as exc_info:
        msgspec.convert(document, Document)
    return exc_info.value


def make_circle_document(**fields):
    return {"shapes": [{"type": "circle", **fields}]}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ([], ValidationDetails("", "expected object, got array")),
        ({"price$": "x"}, ValidationDetails("price$", "expected float, got str")),
        ({"counts": {1: 1}}, ValidationDetails("counts", "expected str, got int as a key")),
        (
            make_circle_document(radius=0),
            ValidationDetails("shapes[0].radius", "expected int >= 1"),
        ),
        ({"size": 1}, ValidationDetails("", "unknown field `size`", unknown_field="size")),
        (
            make_circle_document(),
            ValidationDetails(
                "shapes[0]", "missing required field `radius`", missing_field="radius"
            ),
        ),
        (
            {"shapes": [{}]},
            ValidationDetails("shapes[0]", "missing required field `type`", missing_field="type"),
        ),
        (
            {"color": "green"},
            ValidationDetails("color", "invalid value 'green'", is_invalid_choice=True),
        ),
        (
            {"shapes": [{"type": "line"}]},
            ValidationDetails("shapes[0].type", "invalid value 'line'", is_invalid_choice=True),
        ),
    ],
)
def test_parser_matches_msgspec_wording(document, expected):
    error = get_validation_error(document)
    assert parse_validation_error(error) == expected, (
        f"msgspec {msgspec.__version__} words this error as {str(error)!r};"
        " update the patterns in ctrserve/common/validation.py"
    )


@pytest.mark.parametrize("name", ["", "a`b", "a\nb", "a - at `$.b`"])
def test_parser_preserves_unknown_field_name(name):
    details = parse_validation_error(get_validation_error(make_circle_document(**{name: 1})))
    assert (details.path, details.unknown_field) == ("shapes[0]", name)


@pytest.mark.parametrize(("document", "expected"), [([], "body"), ({"color": 1}, "body.color")])
def test_parser_prefixes_path_with_root(document, expected):
    assert parse_validation_error(get_validation_error(document), "body").path == expected
