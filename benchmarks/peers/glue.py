"""What every peer runs: raw rows to tensors by dict look-ups, then the baseline export.

`benchmarks.peer_export` writes the model directory. The loops over values all run in C.
"""

import gc
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain, pairwise, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import orjson
from numpy.typing import NDArray

Row = Mapping[str, Any]
Feature = dict[str, Any]
Inputs = tuple[NDArray[np.int64], NDArray[np.float32]]

FEATURES_FILE = "features.json"
GRAPH_FILES = {"fp32": "model.onnx", "int8": "model.int8.onnx"}


def _make_list_encoder(feature: Feature) -> Callable[[str | None], list[int]]:
    table, max_length = feature["table"], feature["max_length"]

    @cache
    def encode_list(text: str | None) -> list[int]:
        items = text.split(feature["separator"]) if text else []
        rows = [table.get(item, feature["unknown_row"]) for item in items]
        return (rows + [0] * max_length)[:max_length]

    return encode_list


class _Columns:
    """Encodes some of the features, and knows their indices in the tensors."""

    def __init__(self, features: list[Feature]) -> None:
        categorical, buckets, lists, numeric = (
            [feature for feature in features if feature["type"] == feature_type]
            for feature_type in ("categorical", "buckets", "list", "numeric")
        )
        id_indices = [slot for f in categorical + buckets + lists for slot in f["slots"]]
        self.id_indices = np.sort(id_indices)
        self.number_indices = np.array([f["slots"][0] for f in numeric], np.int64)
        self._id_order = np.argsort(id_indices)
        self._getters = [f["table"].get for f in categorical]
        self._unknown_rows = [repeat(f["unknown_row"]) for f in categorical]
        self._categories = itemgetter(*(f["name"] for f in categorical))
        self._numbers = itemgetter(*(f["name"] for f in numeric)) if numeric else None
        self._buckets = [
            (itemgetter(f["name"]), np.array(f["boundaries"]), np.array(f["rows"])) for f in buckets
        ]
        self._lists = [(itemgetter(f["name"]), _make_list_encoder(f)) for f in lists]

    def encode(self, rows: Sequence[Row]) -> Inputs:
        # A column at a time, so that each table's frequent entries stay in cache.
        columns = zip(*map(self._categories, rows), strict=True)
        ids_by_column = chain.from_iterable(map(map, self._getters, columns, self._unknown_rows))
        row_count = len(rows)
        flat_ids = np.fromiter(ids_by_column, np.int64, row_count * len(self._getters))
        ids = flat_ids.reshape(-1, row_count)
        if self._buckets or self._lists:
            ids = np.vstack([ids, *self._encode_other_ids(rows)])[self._id_order]
        values = chain.from_iterable(map(self._numbers, rows)) if self._numbers else ()
        numbers = np.fromiter(values, np.float32, row_count * len(self.number_indices))
        return ids.T.copy(), numbers.reshape(row_count, -1)

    def _encode_other_ids(self, rows: Sequence[Row]) -> list[NDArray[np.int64]]:
        """Return the ids of the buckets and the lists, with a column for each of `rows`."""
        ids = []
        for get_value, boundaries, bucket_rows in self._buckets:
            values = np.fromiter(map(get_value, rows), np.float64, len(rows))
            ids.append(bucket_rows[boundaries.searchsorted(values, "right")])
        for get_value, encode_list in self._lists:
            items = chain.from_iterable(map(encode_list, map(get_value, rows)))
            ids.append(np.fromiter(items, np.int64).reshape(len(rows), -1).T)
        return ids


class Model:
    def __init__(self, directory: Path, precision: str = "fp32") -> None:
        features = orjson.loads((directory / FEATURES_FILE).read_bytes())
        self.categorical = [f["name"] for f in features if f["type"] == "categorical"]
        numeric = [f for f in features if f["type"] == "numeric"]
        self.numeric = [f["name"] for f in numeric]
        self.context = {f["name"] for f in features if f["context"]}
        self._mean = np.array([f["shift"] for f in numeric], np.float32)
        self._std = np.array([f["scale"] for f in numeric], np.float32)

        shared_rows: dict[int, int] = {}  # shared int objects keep more of the tables in cache
        for feature in features:
            if "values" in feature:
                rows = [shared_rows.setdefault(row, row) for row in feature.pop("rows")]
                feature["table"] = dict(zip(feature.pop("values"), rows, strict=True))
        self._all_columns = _Columns(features)
        if self.context:
            self._row_columns = _Columns([f for f in features if not f["context"]])
            self._context_columns = _Columns([f for f in features if f["context"]])
        self._id_width = len(self._all_columns.id_indices)
        self._record = make_record_type(self._id_width, len(numeric))

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # it has one core: no pool, so nothing spins
        self._session = onnxruntime.InferenceSession(
            directory / GRAPH_FILES[precision], options, ["CPUExecutionProvider"]
        )
        gc.freeze()
        gc.set_threshold(100_000)

    def encode(self, requests: Sequence[Row]) -> Inputs:
        """All the requests' rows as one batch. A context is looked up once."""
        rows = list(chain.from_iterable(map(itemgetter("rows"), requests)))
        if requests[0].get("context"):
            row_inputs = self._row_columns.encode(rows)
            shared = self._context_columns.encode([request["context"] for request in requests])
            counts = [len(request["rows"]) for request in requests]
            ids = np.empty((len(rows), self._id_width), np.int64)
            numbers = np.empty((len(rows), len(self.numeric)), np.float32)
            ids[:, self._row_columns.id_indices], numbers[:, self._row_columns.number_indices] = (
                row_inputs
            )
            ids[:, self._context_columns.id_indices] = shared[0].repeat(counts, 0)
            numbers[:, self._context_columns.number_indices] = shared[1].repeat(counts, 0)
        else:
            ids, numbers = self._all_columns.encode(rows)
        numbers = (numbers - self._mean) / self._std
        numbers[np.isnan(numbers)] = 0  # a missing number takes the mean
        return ids, numbers

    def run(self, ids: NDArray[np.int64], numbers: NDArray[np.float32]) -> NDArray[np.float32]:
        scores: NDArray[np.float32]
        (scores,) = self._session.run(["score"], {"ids": ids, "numbers": numbers})
        return scores

    def score_json(self, bodies: Sequence[Any]) -> list[NDArray[np.float32]]:
        requests = list(map(orjson.loads, bodies))
        counts = [len(request["rows"]) for request in requests]
        return _split_scores(self.run(*self.encode(requests)), counts)

    def score_tensors(self, bodies: Sequence[Any]) -> list[NDArray[np.float32]]:
        """For bodies that the client has already encoded, as rows of `make_record_type`."""
        records = np.frombuffer(b"".join(bodies), self._record)
        counts = [len(body) // self._record.itemsize for body in bodies]
        return _split_scores(self.run(records["ids"].copy(), records["numbers"].copy()), counts)


def make_record_type(ids: int, numbers: int) -> np.dtype[np.void]:
    return np.dtype([("ids", np.int64, ids), ("numbers", np.float32, numbers)])


def _split_scores(scores: NDArray[np.float32], counts: list[int]) -> list[NDArray[np.float32]]:
    return [scores[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
