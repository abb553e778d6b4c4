"""The hash functions in plain Python, on unsigned integers. It imports nothing from `streamer`."""

import itertools

MODULUS = 2**64
SIGN_BIT = 2**63
MULTIPLIER = 0x9E3779B97F4A7C15


def mix_bits(value):
    product = value * MULTIPLIER % MODULUS
    return (product ^ product >> 32) * MULTIPLIER % MODULUS


def unmix_bits(mixed):
    inverse = pow(MULTIPLIER, -1, MODULUS)
    product = mixed * inverse % MODULUS
    return (product ^ product >> 32) * inverse % MODULUS


def hash_integer(value):
    return mix_bits(value) >> 32


def split_words(data):
    """Returns the 8-byte words of `data`. The last one overlaps the previous one unless the length divides by 8."""
    return [data[offset : offset + 8] for offset in range(0, len(data) - 8, 8)] + [data[-8:]]


def compute_legacy_fingerprint(data, seed=SIGN_BIT):
    """Returns the fingerprint of format 2."""
    if len(data) < 8:
        return int.from_bytes(data, "little") | len(data) << 56
    state = seed
    for word in split_words(data):
        mixed = mix_bits(state ^ int.from_bytes(word, "little"))
        state = mixed ^ mixed >> 29
    return state | SIGN_BIT


def compute_fingerprint(data):
    fingerprint = compute_legacy_fingerprint(data)
    if len(data) <= 8:
        return fingerprint
    tail_bytes = (len(data) - 1) % 8 + 1
    shorter_ids = [data[:-tail_bytes] + data[-count:] for count in range(1, tail_bytes)]
    if all(split_words(shorter_id) != split_words(data) for shorter_id in shorter_ids):
        return fingerprint
    candidates = (unmix_bits(mix_bits(fingerprint) ^ salt) for salt in itertools.count(tail_bytes, 8))
    return next(candidate for candidate in candidates if candidate >= SIGN_BIT)


def compute_signature(user, labels, items):
    signature = 0
    for strings in ([user], [labels], items):
        mixed = 31 * signature + compute_fingerprint("".join(f"{string}\0" for string in strings).encode())
        signature = hash_integer(mixed) << 32 | hash_integer(~mixed)
    return signature
