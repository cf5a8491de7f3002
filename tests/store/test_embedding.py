import zlib

import numpy as np
import pytest

import unghost

from support import copy_of, exists
from support.reader import payloads

SAME = {"sedan": "car", "automobile": "car", "kitten": "cat"}


class Model:
    """A random vector for each word, and one for words that mean the same."""

    def __init__(self, seed=0, size=64, noise=0.0):
        self.seed, self.size, self.noise, self.texts = seed, size, noise, []

    def __call__(self, texts):
        self.texts += texts
        return [sum(map(self.word, text.split())) + self.noise * self.word("noise") for text in texts]

    def word(self, word):
        return np.random.default_rng([self.seed, zlib.crc32(SAME.get(word, word).encode())]).normal(size=self.size)


def best(memory, query, **options):
    return memory.search(query, **options)[0].key


def test_meaning_and_keywords_are_fused(home):
    with unghost.open(home, embed=Model()) as memory:
        memory.write_many([("a", "red sedan"), ("b", {"pet": "small kitten"}), ("c", "running shoes"), ("d", "tea")])
        assert (best(memory, "automobile"), best(memory, "cat"), best(memory, "runs")) == ("a", "b", "c")
    with unghost.open(home) as memory:
        assert memory.search("automobile") == []


def test_an_update_gets_a_new_vector_and_a_given_one_is_kept(home):
    model = Model()
    with unghost.open(home, embed=model) as memory:
        memory.write_many([("a", "sedan"), ("b", "tea"), ("c", "hat")])
        memory.write("a", "kitten")
        memory.write("b", "never embedded", vector=model.word("car"))
        assert (best(memory, "cat"), best(memory, "automobile")) == ("a", "b")
    assert "never embedded" not in model.texts


def test_records_without_a_vector_get_one_once(home, clock):
    with unghost.open(home, clock=clock) as memory:
        ref = memory.write("a", "sedan", namespace="users", ttl="1h")
        memory.write("b", "kitten", namespace="users")
        memory.write("expired", "too old", namespace="users", ttl="1s")
        memory.write("elsewhere", "not asked for")
        before = memory.get("a", namespace="users")
    clock.advance(5)
    model = Model()
    for _ in range(2):
        with unghost.open(home, embed=model, clock=clock) as memory:
            assert best(memory, "car", namespace="users") == "a"
            assert memory.get("a", namespace="users") == before
            assert before.ref == ref
    assert [model.texts.count(text) for text in ("sedan", "too old", "not asked for")] == [1, 0, 0]


def test_a_record_that_changes_while_it_is_embedded_is_left_alone(home):
    def meddling(texts):
        if "sedan" in texts:
            other.forget("a")
            other.write("b", "tea")
        return Model()(texts)

    with unghost.open(home) as other, unghost.open(home, embed=meddling) as memory:
        other.write_many([("a", "sedan"), ("b", "kitten")])
        assert memory.search("automobile") == []
        assert [(each["key"], "vector" in each) for each in payloads(home / "data", home / "keys")] == [("b", False)]


def test_a_forgotten_vector_is_in_no_earlier_copy(home):
    with unghost.open(home, embed=Model()) as memory:
        memory.write_many([("a", "sedan"), ("b", "kitten")])
        old = copy_of(home / "data")
        memory.forget("a")
        assert [record.key for record in memory.search("automobile")] == ["b"]
    assert [each["key"] for each in payloads(old, home / "keys") if each["vector"]] == ["b"]


@pytest.mark.parametrize(("changed", "cause"), [(Model(seed=1), "another embedding model"), (Model(size=32), "32 dim")])
def test_a_changed_model_is_an_error_until_its_vectors_are_gone(home, changed, cause):
    with unghost.open(home, embed=Model()) as memory:
        memory.write("a", "sedan", namespace="users/alice")
    with unghost.open(home, embed=changed) as memory:
        with pytest.raises(unghost.InvalidInput, match=cause):
            memory.write("b", "kitten", namespace="users/bob")
        with pytest.raises(unghost.InvalidInput, match=cause):
            memory.search("car")
        memory.forget("a", namespace="users/alice")
        memory.write("b", "kitten", namespace="users/bob")
        assert best(memory, "cat") == "b"


def test_a_model_that_is_not_quite_repeatable_is_the_same_model(home):
    for key, model in (("sedan", Model()), ("kitten", Model(noise=0.4))):
        with unghost.open(home, embed=model) as memory:
            memory.write(key, key)
            assert best(memory, "car") == "sedan"


def test_a_wrong_dimension_is_an_error(memory):
    memory.write("a", 1, namespace="users/alice", vector=[1, 0, 0])
    with pytest.raises(unghost.InvalidInput, match="2 dimensions, but stored ones have 3"):
        memory.write_many([("c", 1), {"key": "b", "value": 1, "vector": [1, 0]}], namespace="users/bob")
    with pytest.raises(unghost.InvalidInput, match="2 dimensions, but stored ones have 3"):
        memory.search(vector=[1, 0])
    assert [record.key for record in memory.records()] == ["a"]


def test_each_top_level_namespace_may_have_its_own_dimension(memory):
    for place, vector in (("texts", [1, 0, 0]), ("images", [1, 0]), ((), [1])):
        memory.write("k", 1, namespace=place, vector=vector)
    assert [record.namespace for record in memory.search(vector=[1, 1], namespace="images")] == [("images",)]
    with pytest.raises(unghost.InvalidInput):
        memory.search(vector=[1, 1])


@pytest.mark.parametrize("answer", [None, [], [[1.0]] * 3, [[1.0], [1.0, 2.0]], [[float("inf")]] * 2, [1.0, 2.0]])
def test_an_embedder_that_answers_wrongly_writes_nothing(home, answer):
    with unghost.open(home, embed=lambda texts: answer) as memory:
        with pytest.raises(unghost.InvalidInput, match="one vector"):
            memory.write_many([("a", 1), ("b", 2)])
        assert memory.records() == []


def test_a_bad_embedder_makes_no_home(home):
    with pytest.raises(unghost.InvalidInput):
        unghost.open(home, embed=3)
    assert not exists(home)
