import json
import pickle

import numpy as np
import pytest

from unghost.errors import InvalidInput
from unghost.scan.scanner import scan, searchable
from unghost.scan.search import CHUNK

WRITERS = {
    "<f4": (lambda v: v.astype("<f4").tobytes(), "float32"),
    ">f4": (lambda v: v.astype(">f4").tobytes(), "big-endian float32"),
    "<f8": (lambda v: v.astype("<f8").tobytes(), "float64"),
    ">f8": (lambda v: v.astype(">f8").tobytes(), "big-endian float64"),
    "pickle": (lambda v: pickle.dumps(v.tolist()), "pickled float64"),
    "json": (lambda v: json.dumps(v.tolist()).encode(), "decimal text"),
    "indented": (lambda v: json.dumps({"a": {"b": v.tolist()}}, indent=4).encode(), "decimal text"),
    "pgvector": (lambda v: f"[{','.join(map(str, v.astype('f4')))}]".encode(), "decimal text"),
    "six places": (lambda v: " ".join(f"{x:.6f}" for x in v).encode(), "decimal text"),
}


def vector(seed, size):
    return np.random.default_rng(seed).normal(size=size) * 3


def forms(data, wanted):
    return {hit.form for hit in scan([data], [tuple(map(float, wanted))]).hits}


def normalised_in_float32(values):
    values = values.astype("f4")
    return values * (np.float32(1) / np.sqrt(np.cumsum(values * values)[-1]))


@pytest.mark.parametrize("size", [2, 3, 8, 384, 1536])
@pytest.mark.parametrize("writer", WRITERS)
def test_as_given_and_as_another_program_normalised_it(writer, size):
    write, form = WRITERS[writer]
    for seed in range(12):
        given = vector(seed, size)
        assert forms(b"x" + write(given) + b"x", given) == {f"vector as {form}"}
        assert forms(write(normalised_in_float32(given)), given) == {f"vector as {form}, normalised"}
        assert forms(write(given + vector(99, size) / 300), given) == set()


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("given", [(1, 2, 3), (0.5, 0.25), (0.1, 0.7, -0.3), (0, 0, 1, 0, -1), (3, 100), (1e5, 2e6)])
def test_round_numbers(writer, given):
    write, form = WRITERS[writer]
    assert forms(write(np.array(given, float)), given) == {f"vector as {form}"}


@pytest.mark.parametrize("given", [[1, 2, 3], [3, 2, 1], [1e-7, -2.5e-7], [1.234567e-9, 3.456789e-9]])
def test_integers_and_exponents_in_text(given):
    assert forms(json.dumps(given).encode(), given) == {"vector as decimal text"}
    assert forms(json.dumps([11 * value for value in given]).encode(), given) == set()


@pytest.mark.parametrize("writer", ["<f4", "pickle", "json"])
def test_one_page_of_a_long_vector(writer):
    write, form = WRITERS[writer]
    given = vector(1, 1536)
    written = write(given)
    assert forms(written[len(written) // 2 :][: len(written) // 5], given) == {f"vector as {form}, fragment"}


def test_a_sparse_vector_is_found_but_not_in_zeros_or_in_its_like():
    given, other = np.zeros(384), np.zeros(384)
    given[[5, 300]] = other[[5, 301]] = 1
    assert forms(given.astype("f4").tobytes(), given) == {"vector as float32"}
    assert forms(bytes(9999) + other.astype("f4").tobytes() + bytes(9999), given) == set()


def test_across_a_chunk_border():
    given = vector(1, 384)
    assert forms(bytes(CHUNK - 701) + given.tobytes(), given) == {"vector as float64"}


def test_a_thousand_vectors_in_one_pass():
    given = vector(1, (1000, 384))
    hits = scan([given[::2].astype("f4").tobytes()], [tuple(row.tolist()) for row in [*given, given[0]]]).hits
    assert [hit.needle for hit in hits] == [*range(0, 1000, 2), 1000]


@pytest.mark.parametrize("given", [(), (1.5,), (0.0, 0.0), (0.0, 1.0, 0.0), (1.0, float("nan")), (1.0, "2"), None])
def test_what_would_match_everywhere_or_nowhere_is_refused(given):
    assert not searchable(given)
    with pytest.raises(InvalidInput):
        scan([b""], [given])
