"""Saved state depends on the golden values in this file. To change one, start a new snapshot format."""

import itertools
import random

import numpy as np
import pytest

from streamer.columnar.columns import StringArray
from streamer.columnar.hashing import compute_fingerprints, hash_integers, hash_pairs, mix_integers
from streamer.engine.join.recent_events import compute_signatures
from streamer.engine.shards import compute_shards
from streamer.model.events import LABEL_SEPARATOR
from tests import naive_hashing
from tests.driver import MINUTE_MS, evaluate_log, make_interaction, make_recommendation
from tests.events import make_recommendation_batch

# These are each id's fingerprint, the 32-bit hash of that, and the shard.
GOLDEN_IDS = {
    "": (0x0000000000000000, 0x00000000, 0),
    "u1": (0x0200000000003175, 0x61FD7457, 7),
    "1234567": (0x0737363534333231, 0x20F817D2, 18),
    "12345678": (0xAAD6655E6D6972CD, 0xFE9BF0FE, 30),
    "100000001": (0xF0B41F55B485509A, 0x70E40340, 32),
    "1000000001": (0xF010455260702761, 0x70E40340, 32),
    "0000000000000042": (0xBB3940C51D23BBF0, 0x35200455, 21),
    "grüner-tee": (0xB746826EA15E00DA, 0x2A3158EB, 27),
    "6f1f0c52-7d0e-4b8a-9c35-0a41d2e7b9f3": (0xF7A4098F5DB9A9F2, 0x4532DC63, 3),
}
EDGE_INTEGERS = [0, 1, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 1]
ID_FAMILIES = {
    "consecutive numbers": lambda: (str(10**power + step) for power in range(6, 20) for step in range(-5000, 5000)),
    "zero-padded numbers": lambda: (f"{number:0{width}}" for width in range(7, 21) for number in range(10_000)),
    "two digits": lambda: ("".join(bits) for length in range(7, 18) for bits in itertools.product("01", repeat=length)),
    "repeated patterns": lambda: (
        (pattern * length)[:length] for pattern in ("a", "0", "\0", "ab", "abc", "1234567") for length in range(200)
    ),
    "prefixed numbers": lambda: (
        f"{'user-' * count}{10**power + step}" for count in range(5) for power in range(20) for step in range(500)
    ),
}


def compute_id_fingerprints(ids):
    return compute_fingerprints(StringArray.from_strings(ids))


def to_unsigned_list(values):
    return values.view(np.uint64).tolist()


def make_random_ids(rng, count):
    """Small alphabets make it likely that the last two words of an id also fit a shorter id."""
    alphabets = ["0", "01", "0123456789", "0123456789abcdef-", "a\0é€😀"]
    return ["".join(rng.choices(rng.choice(alphabets), k=rng.randrange(70))) for _ in range(count)]


def test_fingerprints_hashes_and_shards_have_their_golden_values():
    fingerprints = compute_id_fingerprints(list(GOLDEN_IDS))
    columns = (
        to_unsigned_list(fingerprints),
        hash_integers(fingerprints).tolist(),
        compute_shards(fingerprints).tolist(),
    )
    assert list(zip(*columns, strict=True)) == list(GOLDEN_IDS.values())


def test_a_list_signature_has_its_golden_value():
    lists = make_recommendation_batch(
        [make_recommendation("1000000001", ["tea", "100000001"], 0, model="ranker", surface="home")]
    )
    assert to_unsigned_list(compute_signatures(lists)) == [0x85F1A9B06319A253]


@pytest.mark.parametrize("seed", range(3))
def test_fingerprints_equal_the_naive_ones(seed):
    ids = make_random_ids(random.Random(seed), 5000)
    expected = [naive_hashing.compute_fingerprint(value.encode()) for value in ids]
    assert to_unsigned_list(compute_id_fingerprints(ids)) == expected
    # A short id at the end of its buffer is read byte by byte.
    assert [to_unsigned_list(compute_id_fingerprints([value]))[0] for value in ids] == expected


def test_integer_hashes_equal_the_naive_ones():
    rng = random.Random(0)
    integers = EDGE_INTEGERS + [rng.getrandbits(rng.randint(1, 64)) for _ in range(5000)]
    values = np.array(integers, np.uint64).view(np.int64)
    assert to_unsigned_list(mix_integers(values)) == [naive_hashing.mix_bits(value) for value in integers]
    assert hash_integers(values).tolist() == [naive_hashing.hash_integer(value) for value in integers]
    assert to_unsigned_list(hash_pairs(values, values[::-1])) == [
        naive_hashing.mix_bits(naive_hashing.mix_bits(first) ^ second)
        for first, second in zip(integers, reversed(integers), strict=True)
    ]


def test_list_signatures_equal_the_naive_ones():
    rng = random.Random(0)
    rows = [make_random_ids(rng, rng.randint(2, 6)) for _ in range(2000)]
    lists = make_recommendation_batch(
        [make_recommendation(user, items, 0, model=model) for user, model, *items in rows]
    )
    assert to_unsigned_list(compute_signatures(lists)) == [
        naive_hashing.compute_signature(user, f"{model}{LABEL_SEPARATOR}unknown", items) for user, model, *items in rows
    ]


@pytest.mark.parametrize("family", ID_FAMILIES)
def test_structured_ids_do_not_collide(family):
    ids = list(set(ID_FAMILIES[family]()))
    assert len(np.unique(compute_id_fingerprints(ids))) == len(ids)


@pytest.mark.parametrize("length", [8, 9, 15, 16, 17, 36])
def test_every_byte_affects_half_of_the_bits(length):
    rng = random.Random(length)
    ids = ["".join(rng.choices("0123456789abcdef", k=length)) for _ in range(2000)]
    for index in range(length):
        changed_ids = [f"{value[:index]}{chr(ord(value[index]) ^ 1)}{value[index + 1 :]}" for value in ids]
        differences = compute_id_fingerprints(ids) ^ compute_id_fingerprints(changed_ids)
        assert np.bitwise_count(differences.view(np.uint64)).mean() == pytest.approx(63 / 2, abs=2)


def test_every_id_keeps_the_32_bit_hash_of_format_2():
    """So no user changes shard, A/B bucket or membership of the pair sample."""
    ids = make_random_ids(random.Random(0), 5000)
    legacy_fingerprints = [naive_hashing.compute_legacy_fingerprint(value.encode()) for value in ids]
    assert hash_integers(compute_id_fingerprints(ids)).tolist() == list(
        map(naive_hashing.hash_integer, legacy_fingerprints)
    )


@pytest.mark.parametrize("id_field", ["user_id", "request_id"])
def test_a_click_does_not_credit_the_list_of_an_id_with_the_same_words(id_field):
    recommendation = make_recommendation("someone", ["oat", "jam"], 0) | {id_field: "100000001"}
    click = make_interaction("someone", "oat", MINUTE_MS) | {id_field: "1000000001"}
    _, [row] = evaluate_log([recommendation, click], enabled_metrics="precision")
    assert row["precision"] == 0
    _, [row] = evaluate_log([recommendation, click | {id_field: "100000001"}], enabled_metrics="precision")
    assert row["precision"] == 0.5
