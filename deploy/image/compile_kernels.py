"""Call each kernel that a server uses, so that Numba's cache has it and a container starts at once."""

import numpy as np
import pyarrow as pa

from ctrserve.features.base_scorer import compute_probabilities
from ctrserve.features.encoder import Encoder
from ctrserve.features.schema import Categorical, Schema
from ctrserve.features.vocabulary import Vocabulary, compute_category_keys
from ctrserve.runtime.context_groups import ContextGroups
from ctrserve.service.codecs import warm_up
from ctrserve.service.monitoring.counters import SCORE_BOUNDS, Histogram

schema = Schema(features=(Categorical(name="id", size=3, context=True),))
encoder = Encoder(schema, Vocabulary.build(schema, {"id": (compute_category_keys(["a"]), [2])}))
ContextGroups(encoder.layout).find_groups(
    encoder.encode_features(pa.record_batch({"id": ["a", "b"]}))
)
scores = compute_probabilities(np.zeros(2, np.float32))
Histogram(SCORE_BOUNDS, np.zeros(len(SCORE_BOUNDS) + 2).data).observe_all(scores)
warm_up.compile_kernels()
