"""Attribution of a mismatch to features, by scoring the rows again with changed inputs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ctrserve.common.errors import UserError, format_value
from ctrserve.features.encoder import Encoder
from ctrserve.features.layout import PADDING_ID, Tensors
from ctrserve.features.schema import Categorical, CategoryList, Feature, Numeric
from ctrserve.models.parity.reference import Reference

type LogitFunction = Callable[[Tensors], NDArray[np.float32]]

TOLERANCE = 1e-5
_MAX_SUSPECTS = 8
_MIN_Z_SCORE = 4.0
_PERMUTATION_COUNT = 4
_NEWTON_STEPS, _DIFFERENCE_STEP = 8, 1e-2
_COMMON_SEEDS = (0, 1, 42)
_MAX_LOGIT = 16.0  # a float32 probability resolves no more


class CorrectionSearch:
    """Works on the rows of `reference.raw_rows`."""

    def __init__(
        self, reference: Reference, encoder: Encoder, compute_logits: LogitFunction
    ) -> None:
        self._encoder, self._layout, self._rows = encoder, encoder.layout, reference.raw_rows
        self._compute_logits = compute_logits
        self._tensors = encoder.resolve_values(reference.parsed_values[: len(self._rows)])
        self._expected = reference.expected_scores[: len(self._rows)]
        with np.errstate(divide="ignore"):
            logits = np.log(self._expected) - np.log1p(-self._expected)
        self._expected_logits = logits.clip(-_MAX_LOGIT, _MAX_LOGIT)

    def find_corrections(self) -> list[str]:
        """Describe each single change to the features under which all the scores match."""
        if self._is_match(self._tensors):  # only later rows differ
            return []
        suspects = list(self._correlations)[:_MAX_SUSPECTS]
        numbers = [f for f in self._encoder.schema.features if isinstance(f, Numeric)]
        for candidates in (
            self._swap_features(suspects),
            self._change_settings(suspects),
            map(self._fit_scaler, numbers),
        ):
            if changes := [change for change, tensors in candidates if self._is_match(tensors)]:
                return [f"The scores match {change}." for change in changes[:_MAX_SUSPECTS]]
        return []

    def describe_suspects(self) -> list[str]:
        threshold = max(_MIN_Z_SCORE / len(self._rows) ** 0.5, max(self._correlations.values()) / 2)
        return [
            f"The error follows the effect of {format_value(feature.name)} (correlation"
            f" {correlation:.2f}): check its {list_settings(feature)}, and its position among the"
            " features."
            for feature, correlation in list(self._correlations.items())[:_MAX_SUSPECTS]
            if correlation >= threshold
        ]

    @cached_property
    def _correlations(self) -> dict[Feature, float]:
        """Each feature's absolute correlation with the error, in descending order.

        A feature's effect is the change in the logit when it takes other rows' values. The effect of
        a wrongly encoded feature is itself part of the error.
        """
        logits, rng, correlations = self._run_model(self._tensors), np.random.default_rng(0), {}
        for feature in self._encoder.schema.features:
            effects = np.zeros(len(logits))
            for _ in range(_PERMUTATION_COUNT):
                tensors = self._copy_tensors()
                rng.shuffle(self._select_inputs(tensors, feature))
                effects += logits - self._run_model(tensors)
            a, b = (x - x.mean() for x in (effects, logits - self._expected_logits))
            correlation = abs(a @ b) / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30)
            correlations[feature] = float(np.nan_to_num(correlation))
        return dict(sorted(correlations.items(), key=lambda item: -item[1]))

    def _swap_features(self, suspects: Sequence[Feature]) -> Iterator[tuple[str, Tensors]]:
        for pair in combinations([f for f in self._encoder.schema.features if f in suspects], 2):
            tensors = self._copy_tensors()
            first, second = (self._select_inputs(tensors, feature) for feature in pair)
            if (first.dtype, first.shape) != (second.dtype, second.shape):
                continue
            first[:], second[:] = second.copy(), first.copy()
            if not isinstance(pair[0], Numeric):
                tables = [self._layout.table_rows[feature.name] for feature in pair]
                for ids, table, old_table in zip(
                    (first, second), tables, tables[::-1], strict=True
                ):
                    ids += (ids != PADDING_ID) * (table.start - old_table.start)
                    np.minimum(ids, table.stop - 1, out=ids)
            names = " and ".join(format_value(feature.name) for feature in pair)
            yield f"if {names} are swapped: check the order of the features", tensors

    def _change_settings(self, suspects: Sequence[Feature]) -> Iterator[tuple[str, Tensors]]:
        schema = self._encoder.schema
        hashed = [
            f for f in schema.features if isinstance(f, Categorical | CategoryList) and f.hash
        ]
        groups: list[Sequence[Feature]] = [[feature] for feature in suspects]
        for group in [*groups, hashed] if len(hashed) > 1 else groups:
            names = ", ".join(format_value(feature.name) for feature in group)
            variants = [dict(_list_variants(feature)) for feature in group]
            for setting in variants[0]:
                changed = {f.name: v.get(setting, f) for f, v in zip(group, variants, strict=True)}
                features = tuple(changed.get(f.name, f) for f in schema.features)
                with contextlib.suppress(UserError):  # features that share a column may conflict
                    encoder = Encoder(replace(schema, features=features), self._encoder.vocabulary)
                    yield f"with {setting} for {names}", encoder.encode_features(self._rows)

    def _fit_scaler(self, feature: Numeric) -> tuple[str, Tensors]:
        """Fit `factor * x + offset` to replace the feature's input x, by the Gauss-Newton method."""
        tensors = self._copy_tensors()
        inputs = self._select_inputs(tensors, feature)[:, 0]
        basis = np.stack([inputs, np.ones(len(inputs))], axis=1)
        coefficients = np.array([1.0, 0.0])
        with np.errstate(all="ignore"):
            for _ in range(_NEWTON_STEPS):
                step = _DIFFERENCE_STEP * (inputs.std() or 1)
                inputs += step
                shifted_logits = self._run_model(tensors)
                inputs -= step
                logits = self._run_model(tensors)
                jacobian = basis * ((shifted_logits - logits) / step)[:, None]
                if not np.isfinite(jacobian).all():
                    break
                coefficients += np.linalg.lstsq(jacobian, self._expected_logits - logits)[0]
                inputs[:] = basis @ coefficients
            scale = feature.scale / coefficients[0]
            shift = feature.shift - coefficients[1] * scale
        name = format_value(feature.name)
        return f"with the scaler shift = {shift:.6g}, scale = {scale:.6g} for {name}", tensors

    def _is_match(self, tensors: Tensors) -> bool:
        scores = 1 / (1 + np.exp(-self._run_model(tensors)))
        return bool(np.abs(scores - self._expected).max() <= TOLERANCE)

    def _run_model(self, tensors: Tensors) -> NDArray[np.float64]:
        try:
            return self._compute_logits(tensors).astype(np.float64).clip(-_MAX_LOGIT, _MAX_LOGIT)
        except Exception:  # a user's model may fail in any way on inputs that it never sees
            return np.full(len(tensors.ids), np.nan)

    def _copy_tensors(self) -> Tensors:
        return Tensors(self._tensors.ids.copy(), self._tensors.numbers.copy())

    def _select_inputs(self, tensors: Tensors, feature: Feature) -> NDArray[Any]:
        """Return a writable view of the feature's columns."""
        if isinstance(feature, Numeric):
            return tensors.numbers[:, self._layout.number_slots[feature.name], None]
        return tensors.ids[:, self._layout.id_slots[feature.name]]


def _list_variants(feature: Feature) -> Iterator[tuple[str, Feature]]:
    """Yield settings that are easily mistaken, each with the feature that has it."""
    if isinstance(feature, Numeric):
        yield f"log = {format_value(not feature.log)}", replace(feature, log=not feature.log)
    if not isinstance(feature, Categorical | CategoryList):
        return
    lowercase = not feature.lowercase
    yield f"lowercase = {format_value(lowercase)}", replace(feature, lowercase=lowercase)
    if feature.hash and feature.hash.function in ("crc32", "murmur3", "murmur3-spark"):
        signs: Any = ("unsigned", "signed", "absolute")
        for seed, sign in product(dict.fromkeys([feature.hash.seed, *_COMMON_SEEDS]), signs):
            settings = [f"seed = {seed}"] * (seed != feature.hash.seed)
            settings += [f'hash_sign = "{sign}"'] * (sign != feature.hash.sign)
            if settings:
                changed_hash = replace(feature.hash, seed=seed, sign=sign)
                yield " and ".join(settings), replace(feature, hash=changed_hash)


def list_settings(feature: Feature) -> str:
    if isinstance(feature, Numeric):
        return "scaler (shift, scale, log and clip)"
    if isinstance(feature, Categorical | CategoryList):
        return "hash, seed and hash_buckets" if feature.hash else "vocabulary and first_id"
    return "boundaries and rows"
