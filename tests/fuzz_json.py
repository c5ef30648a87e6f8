"""Coverage-guided fuzzing of the JSON kernels against the object path. It needs `atheris`.

    python -m tests.fuzz_json -max_total_time=600

Each body is decoded twice: by the kernels' source as Python, which shows coverage and checks the
bounds of every memory access, and by the compiled kernels.
"""

import random
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import atheris

from ctrserve.service.codecs import json_kernel, json_syntax, v2_envelope, v2_inputs
from ctrserve.service.codecs.json_reader import JsonReader
from tests.support.json_bodies import BodyGenerator
from tests.support.kernel_interpreter import KernelInterpreter
from tests.support.object_path import PARSER, check_v1_body, check_v2_body

_SEED_COUNT = 40
_READER = JsonReader(PARSER)
_INTERPRETER = KernelInterpreter(PARSER.plan, atheris.instrument_func)
_PATCHES = [patch.object(json_syntax, "PIECE_BYTES", 100)] + [
    patch.object(module, name, _INTERPRETER.interpret_kernel(getattr(module, name)))
    for module, name in [
        (json_kernel, "read_request"),
        (json_syntax, "_find_comma"),
        (v2_envelope, "_copy_request"),
        (v2_inputs, "parse_tensors"),
    ]
]


def check_body(body):
    def compare_paths():
        return check_v2_body(body) if b"inputs" in body else check_v1_body(body, _READER)

    with ExitStack() as stack:
        for kernel_patch in _PATCHES:
            stack.enter_context(kernel_patch)
        compare_paths()
    compare_paths()


def mutate_body(body, max_size, seed):
    """Most byte mutations break the syntax, so also generate bodies and splice them at commas."""
    rng = random.Random(seed)
    if rng.random() < 0.5:
        return atheris.Mutate(body, max_size)
    parts, other_parts = body.split(b","), _generate_body(rng).split(b",")
    if rng.random() < 0.5:
        parts[rng.randrange(len(parts))] = rng.choice(other_parts)
        return b",".join(parts)[:max_size]
    return b",".join(other_parts)[:max_size]


def _generate_body(rng):
    generator = BodyGenerator(rng, rng.choice([0, 0.03]))
    return rng.choice([generator.make_v1_body, generator.make_v2_body])()


def main():
    with tempfile.TemporaryDirectory() as corpus_directory:
        for seed in range(_SEED_COUNT):
            Path(corpus_directory, str(seed)).write_bytes(_generate_body(random.Random(seed)))
        atheris.Setup([*sys.argv, corpus_directory], check_body, custom_mutator=mutate_body)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
