"""The one definition of a `/v1` request.

The JSON decoders, the Arrow metadata keys and the OpenAPI document all derive from `ScoreRequest`.
To act on a new field, also copy it to `DecodedRequest`. The JSON kernel reads the first three fields
by their index, so append new ones.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

TimeoutMs = Annotated[float, Meta(gt=0, le=86_400_000)] | None
TopK = Annotated[int, Meta(ge=1)] | None


class ScoreRequest[Context, Row, Columns](msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Set either `rows` or `columns`."""

    context: Annotated[Context | None, Meta(description="Features that all rows share.")] = None
    rows: Annotated[list[Row] | None, Meta(description="An object for each candidate.")] = None
    columns: Annotated[Columns | None, Meta(description="An array for each feature.")] = None
    timeout_ms: Annotated[TimeoutMs, Meta(description="Fail if not scored in this time.")] = None
    top_k: Annotated[TopK, Meta(description="Return only this many highest scores.")] = None


OPTION_NAMES = tuple(
    name for name in ScoreRequest.__struct_fields__ if name not in ("rows", "columns")
)
"""The fields beside the table of candidates."""
