"""Both stores against LangGraph's InMemoryStore, on seeded random operations."""

import hashlib
import json
import random

import pytest

import unghost

pytest.importorskip("langgraph.store.base")

from langgraph.store.base import GetOp, ListNamespacesOp, MatchCondition, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore

from unghost.integrations.langgraph import GuardedStore, UnghostStore

LABELS = ["a", "a-b", "a_b", "%", "é"]
FILTERS = [
    None,
    {},
    {"tag": "x"},
    {"tag": None},
    {"tag": {"$ne": "x"}},
    {"tag": {"$eq": "y"}, "n": {"$gte": 2}},
    {"n": {"$gt": 1, "$lte": 3}},
    {"n": {"$lt": 2.5}},
    {"n": 3.0},
    {"inner": {"flag": True}},
    {"inner": {"flag": {"$ne": False}}},
    {"list": [1, "x"]},
]


def embed(texts):
    generators = [random.Random(hashlib.sha256(text.encode()).digest()) for text in texts]
    return [[generator.gauss() for _ in range(8)] for generator in generators]


def labels(rng, least, most, among=LABELS):
    return tuple(rng.choices(among, [4, *[1] * (len(among) - 1)], k=rng.randint(least, most)))


def value(rng):
    optional = {"tag": rng.choice("xy"), "inner": {"flag": rng.random() < 0.5}, "list": [1, rng.choice("xy")]}
    some = {name: each for name, each in optional.items() if rng.random() < 0.6}
    return {"text": f"text {rng.random()}", "n": rng.randint(0, 4), **some}


def operation(rng):
    name, page = (labels(rng, 1, 3), rng.choice("kl")), {"limit": rng.randint(0, 6), "offset": rng.randint(0, 3)}
    kinds = [kind for kind in ("prefix", "suffix", "prefix") if rng.random() < 0.4]
    conditions = tuple(MatchCondition(kind, labels(rng, 1, 2, ["*", *LABELS])) for kind in kinds)
    return rng.choice(
        [
            *[PutOp(*name, value(rng), index=["text"])] * 3,
            PutOp(*name, None),
            GetOp(*name),
            SearchOp(labels(rng, 0, 2), rng.choice(FILTERS), limit=1000),
            SearchOp(labels(rng, 0, 1), rng.choice(FILTERS), query=str(rng.random()), **page),
            ListNamespacesOp(conditions, rng.choice([None, 0, 1, 2]), **page),
        ]
    )


def expected(reference, op):
    """InMemoryStore lists a namespace that was emptied, or only read. That difference is on purpose."""
    if not isinstance(op, ListNamespacesOp):
        return reference.batch([op])[0]
    fresh = InMemoryStore()
    fresh.batch([PutOp(item.namespace, item.key, item.value) for item in reference.search((), limit=1000)])
    return fresh.batch([op])[0]


def comparable(op, result):
    if isinstance(op, SearchOp):
        found = [comparable(None, item) for item in result]
        return found if op.query else sorted(found)
    return (result.namespace, result.key, json.dumps(result.value)) if hasattr(result, "value") else result


def compare(store, seed, batches):
    rng, reference = random.Random(seed), InMemoryStore(index={"dims": 8, "embed": embed})
    answered = set()
    for _ in range(batches):
        ops = [operation(rng) for _ in range(rng.randint(1, 5))]
        for op, result in zip(ops, store.batch(ops), strict=True):
            wanted = expected(reference, op)
            assert comparable(op, result) == comparable(op, wanted), op
            if isinstance(op, SearchOp):
                assert [item.score for item in result] == pytest.approx([item.score for item in wanted], abs=1e-5)
            answered |= {type(op)} if result else set()
    assert answered == {GetOp, SearchOp, ListNamespacesOp}


@pytest.mark.parametrize("seed", range(3))
def test_unghost_store_agrees(home, seed):
    with unghost.open(home, embed=embed) as memory:
        compare(UnghostStore(memory), seed, 200)


def test_guarded_store_agrees(home):
    with GuardedStore(InMemoryStore(index={"dims": 8, "embed": embed}), home=home) as store:
        compare(store, 0, 100)


def test_the_comparison_catches_a_store_that_does_not_delete(home):
    class Keeping(UnghostStore):
        def batch(self, ops):
            deleting = [isinstance(op, PutOp) and op.value is None for op in ops]
            return [None if skip else UnghostStore.batch(self, [op])[0] for op, skip in zip(ops, deleting, strict=True)]

    with unghost.open(home, embed=embed) as memory, pytest.raises(AssertionError, match=r"Op\("):
        compare(Keeping(memory), 0, 200)
