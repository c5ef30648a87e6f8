"""A user's own hashes, buckets and lower-casing, each against the library that defines it."""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.feature_extraction import FeatureHasher
from sklearn.utils import murmurhash3_32

from ctrserve import FeatureError, UserError
from ctrserve.export.feature_description import build_encoder

BUCKET_COUNT = 1_000_003
_RNG = random.Random(0)
TEXTS = ["".join(_RNG.choices("abXYZ019 .-é漢😀", k=length)) for length in range(1, 200)]
TEXTS += ["nan", "True", "7.0", "007", " a ", "1e+30", "2026-01-02"]
INTEGERS = [0, 7, -1, -16, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
# The results of pyfarmhash 0.5.1 for `make_text(length)`, on both sides of each length threshold.
FINGERPRINTS = {
    0: 0x9AE16A3B2F90404F,
    1: 0xEBBF7FF11EFF54B2,
    3: 0x14DBAA5F64CBA7B7,
    4: 0x98F5BE5B22958558,
    7: 0xEECFA6806AF0AD02,
    8: 0xBFE89E3958B0BD2D,
    16: 0x80973607791AC20A,
    17: 0x63CE9EE2EB5A9B9B,
    32: 0x42AD1BCFCA5447CA,
    33: 0x512971C4311651F1,
    64: 0xE89D7555193CB5D2,
    65: 0x9C2FCCDB6970267A,
    128: 0x558D7524AE02E6EE,
    129: 0x0FCC9D8FD6A83014,
    300: 0xC3196F26ACF207C8,
}


def make_text(length):
    return "".join(chr(33 + index * 7 % 90) for index in range(length))


def make_hash_spec(function, **keys):
    return {"type": "categorical", "hash": function, "hash_buckets": BUCKET_COUNT, **keys}


def compute_crc_bucket(value, bucket_count=BUCKET_COUNT):
    return zlib.crc32(str(value).encode()) % bucket_count


def encode_values(spec, values):
    return (build_encoder({"x": spec}, None).encode_features({"x": values}).ids[:, 0] - 1).tolist()


@pytest.mark.parametrize(
    ("spec", "compute_hash"),
    [
        (make_hash_spec("crc32"), lambda text: zlib.crc32(text.encode())),
        (make_hash_spec("crc32", seed=9), lambda text: zlib.crc32(text.encode(), 9)),
        (make_hash_spec("murmur3"), murmurhash3_32),
        (
            make_hash_spec("murmur3", seed=42, hash_sign="unsigned"),
            lambda text: murmurhash3_32(text, 42, positive=True),
        ),
        (
            make_hash_spec("murmur3", hash_sign="absolute"),
            lambda text: FeatureHasher(BUCKET_COUNT).transform([{text: 1}]).indices[0],
        ),
    ],
)
def test_text_hash_matches_library(spec, compute_hash):
    for values in (TEXTS, INTEGERS, [2**64 - 1], [True, False]):
        expected = [compute_hash(str(value)) % BUCKET_COUNT for value in values]
        assert encode_values(spec, values) == expected
        array = pa.array(values, pa.uint64() if len(values) == 1 else None)
        assert encode_values(spec, array) == expected
    assert encode_values(spec, [7.0, None]) == [compute_hash(x) % BUCKET_COUNT for x in ("7", "")]


def test_fingerprint64_matches_farmhash():
    actual = encode_values(make_hash_spec("fingerprint64"), list(map(make_text, FINGERPRINTS)))
    assert actual == [fingerprint % BUCKET_COUNT for fingerprint in FINGERPRINTS.values()]
    # The example of tf.strings.to_hash_bucket_fast.
    spec = make_hash_spec("fingerprint64", hash_buckets=3)
    assert encode_values(spec, ["Hello", "TensorFlow", "2.x"]) == [0, 2, 2]


@pytest.mark.parametrize(
    ("hash_input", "value", "digest"),
    [
        ("text", "ABC", -757602832),  # the example of pyspark.sql.functions.hash
        ("int32", 1, -559580957),
        ("int64", 1, -1712319331),
    ],
)
def test_spark_hash_matches_published_values(hash_input, value, digest):
    spec = make_hash_spec("murmur3-spark", hash_input=hash_input)
    assert encode_values(spec, [value, str(value)]) == [digest % BUCKET_COUNT] * 2


def test_murmur3_of_int32_matches_scikit_learn():
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 100, np.int32)
    actual = encode_values(make_hash_spec("murmur3", hash_input="int32", seed=3), values)
    assert actual == (murmurhash3_32(values, 3) % BUCKET_COUNT).tolist()


def test_modulo_is_exact_for_integers_and_their_text():
    values = [*INTEGERS, 2**63, 2**64 - 1, 10**40 + 1, -(10**25)]
    spec = make_hash_spec("modulo", first_id=2, missing_row=0, unknown_row=1)
    expected = [2 + value % BUCKET_COUNT for value in values]
    assert encode_values(spec, values) == encode_values(spec, list(map(str, values))) == expected
    assert encode_values(spec, ["012", "12.0", 12.0, None, "NaN"]) == [14, 14, 14, 0, 0]
    assert encode_values(spec, ["a", "-", "1.5", "1 2"]) == [1] * 4
    with pytest.raises(FeatureError, match="too large for its floating-point type"):
        encode_values(spec, [2.0**60])


def test_ids_outside_table_are_unknown():
    spec = {"type": "categorical", "vocabulary": "ids", "size": 10, "unknown_row": 0}
    values = [3, "9", 10, -1, 2**64 + 3, 2**63 + 3, "x", None]
    assert encode_values(spec, values) == [3, 9, 0, 0, 0, 0, 0, 0]


def test_lowercase_matches_python():
    characters = [chr(code) for code in range(1, 0x1F000) if chr(code).lower() != chr(code)]
    texts = ["".join(_RNG.choices("ΣΣaA'.\u0301 1İȺ", k=5)) for _ in range(500)] + characters
    actual = encode_values(make_hash_spec("crc32", lowercase=True), texts)
    assert actual == [compute_crc_bucket(text.lower()) for text in texts]
    vocabulary = {"é": 1, 2.5: 2, "ios": 3, 4: 4}
    spec = {"type": "categorical", "vocabulary": vocabulary, "unknown_row": 0, "lowercase": True}
    assert encode_values(spec, ["É", 2.5, "2.5", "iOS", 4, "4", "x"]) == [1, 2, 2, 3, 4, 4, 0]


def test_list_items_are_hashed():
    spec = make_hash_spec("crc32", type="list", max_length=3, padding_row=0, first_id=1)
    ids = build_encoder({"x": spec}, None).encode_features({"x": ["a,5", ["a", 5], None]}).ids
    expected = [1 + compute_crc_bucket("a"), 1 + compute_crc_bucket(5), 0]
    assert (ids - 1).tolist() == [expected, expected, [0, 0, 0]]


@pytest.mark.parametrize("right", [False, True])
def test_buckets_match_numpy_and_torch(right):
    boundaries = np.array([-np.inf, -0.7, 0, 0.1, 0.7, 1, 1, 2**24 + 2, np.inf])
    finite = boundaries[1:-1]
    steps = np.arange(-8, 9)[:, None] * np.spacing(np.float32(finite)).astype(float) / 4
    values = np.concatenate([(finite + steps).ravel(), np.nextafter(finite, 9e9)])
    spec = {"type": "buckets", "boundaries": boundaries, "right": right, "missing_row": 0}
    assert encode_values(spec, values) == np.digitize(values, boundaries, right).tolist()
    tensors = [torch.tensor(array, dtype=torch.float32) for array in (values, boundaries)]
    expected = torch.bucketize(*tensors, right=not right).tolist()
    assert encode_values(spec | {"dtype": "float32"}, values) == expected


def test_cross_and_second_hash_share_columns_across_threads():
    specs = {
        "tab": {"type": "categorical", "vocabulary": {1: 1, "home": 2}, "unknown_row": 0},
        "user": make_hash_spec("modulo"),
        "user_crc": make_hash_spec("crc32", source="user"),
        "pair": make_hash_spec("crc32", cross=["user", "tab"], missing_row=5),
        "filled": make_hash_spec("crc32", cross=["tab", "user"], separator="|", fill="None"),
    }
    encoder = build_encoder(specs, None)
    first_ids = [rows.start for rows in encoder.layout.table_rows.values()]

    def check_user(user):
        tabs = [1, "home", "é" * 63, None] * 500
        expected = [
            [
                {1: 1, "home": 2}.get(tab, 0),
                user % BUCKET_COUNT,
                compute_crc_bucket(user),
                5 if tab is None else compute_crc_bucket(f"{user}_{tab}"),
                compute_crc_bucket(f"{tab}|{user}"),
            ]
            for tab in tabs
        ]
        for arguments in (
            ([{"tab": tab, "user": user} for tab in tabs],),
            ({"tab": pa.array([tab and str(tab) for tab in tabs])}, {"user": str(user)}),
        ):
            assert (encoder.encode_features(*arguments).ids - first_ids).tolist() == expected

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(check_user, INTEGERS))
    with pytest.raises(FeatureError, match=r"rows\[0\].tab.*at most 127 bytes"):
        encoder.encode_features([{"tab": "a" * 128, "user": 1}])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (make_hash_spec("md5"), "md5"),
        (make_hash_spec("crc32", hash_buckets=0), "hash_buckets must be"),
        ({"type": "categorical", "hash": "crc32"}, "requires hash_buckets"),
        (make_hash_spec("modulo", seed=1), "seed does not apply"),
        (make_hash_spec("modulo", fill="a"), "fill must be a valid id"),
        (make_hash_spec("crc32", vocabulary={"a": 1}), "vocabulary"),
        (make_hash_spec("crc32", cross=["a"]), "two or more columns"),
        (make_hash_spec("crc32", cross=["a", "price"]), "reads as a number"),
        ({"type": "buckets", "boundaries": [2, 1], "missing_row": 0}, "ascending"),
    ],
)
def test_invalid_description_names_feature(spec, message):
    with pytest.raises(UserError, match=f'"x".*{message}'):
        build_encoder({"x": spec, "price": {"type": "numeric"}}, None)
