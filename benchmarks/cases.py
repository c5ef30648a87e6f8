"""Models and shapes of input for `input_formats`. A section varies one thing."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute
from msgspec import structs

from benchmarks.reference import (
    IGNORED,
    TRAFFIC,
    VARIANTS,
    build_random_run,
    build_reference_features,
)
from benchmarks.traffic import Row, Traffic
from benchmarks.trained_runs import sample_kuairand_table
from ctrserve.features.schema import RESERVED_ROWS, CategoryList
from ctrserve.models.architecture import ModelType
from ctrserve.models.run import Run

_CLEAN = replace(TRAFFIC, missing_fraction=0)
_LARGE = replace(_CLEAN, values=10_000_000 // TRAFFIC.categorical_count + 1)
_LIST_NAMES, _LIST_ITEMS = ("C1", "C2", "C3"), 8


def _generate_clean_table(rows: int) -> pa.Table:
    return _CLEAN.generate_table(rows, seed=1)


@dataclass(frozen=True)
class Case:
    name: str
    table: Callable[[int], pa.Table] = _generate_clean_table  # of so many rows
    model: str = "dcn-v2"
    build_run: Callable[[], Run] | None = None  # for a model that is not a reference variant
    shuffled: bool = False

    def convert_to_rows(self, table: pa.Table) -> list[Row]:
        rows: list[Row] = table.to_pylist()
        if not self.shuffled:
            return rows
        order = random.Random(0)
        return [dict(order.sample(list(row.items()), len(row))) for row in rows]


def _build_run(kind: ModelType = "dcn-v2", traffic: Traffic = TRAFFIC) -> Run:
    return build_random_run(
        structs.replace(VARIANTS["dcn-v2"], kind=kind), traffic, build_reference_features(traffic)
    )


def _build_list_run() -> Run:
    size = RESERVED_ROWS + TRAFFIC.values
    features = [
        CategoryList(name=f.name, size=size, max_length=_LIST_ITEMS) if f.name in _LIST_NAMES else f
        for f in build_reference_features(TRAFFIC)
    ]
    return build_random_run(VARIANTS["dcn-v2"], TRAFFIC, features)


def _generate_list_table(rows: int, *, as_text: bool) -> pa.Table:
    table = _generate_clean_table(rows)
    for seed, name in enumerate(_LIST_NAMES):
        lengths = np.random.default_rng(seed).integers(0, _LIST_ITEMS + 1, rows)
        source = replace(_CLEAN, categorical_count=len(_LIST_NAMES), numeric_count=0)
        items = source.generate_table(int(lengths.sum()), seed)[name].combine_chunks()
        lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), items)
        column = pyarrow.compute.binary_join(lists, ",") if as_text else lists
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def _generate_ignored_table(rows: int) -> pa.Table:
    table = _generate_clean_table(rows)
    for name, column in zip(IGNORED, table.columns, strict=False):
        table = table.append_column(name, column)
    return table


def _generate_shuffled_table(rows: int) -> pa.Table:
    table = _generate_clean_table(rows)
    return table.select(np.random.default_rng(0).permutation(table.num_columns).tolist())


_STRING_IDS = Case("string ids")

SECTIONS = {
    "kinds": [
        Case(kind, model=kind, build_run=None if kind in VARIANTS else partial(_build_run, kind))
        for kind in get_args(ModelType)
    ],
    "inputs": [
        _STRING_IDS,
        Case("integer ids", partial(_CLEAN.generate_table, seed=1, integer_ids=True)),
        Case("30% nulls", partial(replace(TRAFFIC, missing_fraction=0.3).generate_table, seed=1)),
        Case("3 lists", partial(_generate_list_table, as_text=False), "lists", _build_list_run),
        Case(
            "3 lists as text", partial(_generate_list_table, as_text=True), "lists", _build_list_run
        ),
        Case(f"{len(IGNORED)} ignored names", _generate_ignored_table),
        Case("shuffled keys", _generate_shuffled_table, shuffled=True),
    ],
    "vocabulary": [
        replace(_STRING_IDS, name="520,000 entries"),
        Case(
            "10 million entries",
            partial(_LARGE.generate_table, seed=1),
            "large",
            partial(_build_run, traffic=_LARGE),
        ),
    ],
    "kuairand": [Case("KuaiRand", sample_kuairand_table, "kuairand")],
}
