"""A quick, seeded share of what `make fuzz` does."""

import random
import re

import pytest

from tests.parsers import PAGE_BREAK, PARSERS

VALUES = [
    b"null",
    b"-1",
    b"0",
    b"999",
    b"1e999",
    b"9" * 30,
    b'""',
    b'"x"',
    b"[]",
    b"[[]]",
    b"{}",
    b"true",
    b"[" * 20_000,
]
JSON_VALUE = re.compile(rb'(?<=[:,\[ ])(?:"[^"]*"(?!:)|[\d.]+|null|\[[^\[\]]*\])')


def mutated(data, rng):
    if (values := list(JSON_VALUE.finditer(data))) and rng.random() < 0.7:
        start, stop = rng.choice(values).span()
        return data[:start] + rng.choice(VALUES) + data[stop:]
    start = rng.randrange(len(data) + 1)
    if rng.random() < 0.7:
        return data[:start] + bytes([rng.choice([0, 1, 9, 255, rng.randrange(256)])]) + data[start + 1 :]
    return rng.choice(
        [data[:start], data[start:], data[:start] + PAGE_BREAK + data[start:], data.rpartition(PAGE_BREAK)[2]]
    )


@pytest.mark.parametrize("parser", PARSERS, ids=lambda parser: parser.check.__name__)
def test_a_parser_raises_only_our_own_errors(parser):
    rng = random.Random(0)
    for _ in range(1500):
        data = rng.choice(parser.seeds)
        for _ in range(rng.randint(1, 3)):
            data = mutated(data, rng)
        parser.check(data)
