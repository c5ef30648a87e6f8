"""The user's description of their model's features, converted to an encoder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrserve.features.encoder import Encoder
from ctrserve.features.schema import Schema
from ctrserve.features.vocabulary import Vocabulary
from ctrserve.models.importers.description import FeatureSpecs as FeatureSpecs
from ctrserve.models.importers.description import describe_features
from ctrserve.models.importers.preprocessors import PreprocessorLoader
from ctrserve.models.parity.reference import convert_to_builtins


def build_encoder(
    feature_specs: FeatureSpecs, label: str | None, directory: Path = Path()
) -> Encoder:
    """`directory` is the base of the paths of vocabularies and scalers."""
    described = describe_features(feature_specs, PreprocessorLoader(directory))
    features = tuple(feature for feature, _ in described)
    schema = Schema(features=features, label=label, ignored=(label,) if label else ())
    vocabularies = {f.name: (known.keys, known.rows) for f, known in described if known}
    return Encoder(schema, Vocabulary.build(schema, vocabularies))


def find_max_index_categories(feature_specs: FeatureSpecs) -> dict[str, Any]:
    """Return each column's category with the highest table row, to detect an undersized table."""
    return {
        spec.get("source", name): convert_to_builtins(max(vocabulary, key=vocabulary.__getitem__))
        for name, spec in feature_specs.items()
        if isinstance(vocabulary := spec.get("vocabulary"), Mapping) and vocabulary
    }
