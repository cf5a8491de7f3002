"""What a search finds and in which order, and embedders as they really are."""

import asyncio
import logging
import zlib

import numpy as np
import pytest

import unghost
from unghost.store.search import pieces, searcher

from support import copy_of
from support.reader import payloads

FILLER = " ".join(f"The committee reviewed item {number} of the agenda and moved on." for number in range(30))
FACT = "Her locker code is 4821."


def bag(texts):
    """A vector for each word, added up. Like a real model, it reads only the start of a text."""

    def word(text):
        return np.random.default_rng(zlib.crc32(text.strip(".").lower().encode())).normal(size=256)

    return [sum(map(word, set(text.split()[:200]))) for text in texts]


def keys(hits):
    return [hit.key for hit in hits]


@pytest.mark.parametrize(
    ("text", "query", "languages"),
    [
        ("preferredTheme", "theme", []),
        ("preferred_theme", "preferredTheme", []),
        ("JavaScript", "javascript", []),
        ("the HTTPServer is down", "server", []),
        ("гуляет с собакой", "собака", ["ru"]),  # noqa: RUF001
        ("hat zwei Kinder", "Kind", ["de"]),
        ("Herr Müller", "Mueller", ["de-DE"]),
        ("Herr Müller", "muller", ["de"]),
        ("يحب القهوة", "قهوة", ["ru", "Arabic"]),
        ("likes running", "runs", ["de", "en"]),
    ],
)
def test_other_forms_of_a_word_are_found(home, text, query, languages):
    with unghost.open(home, languages=languages) as memory:
        memory.write_many([("a", text), ("b", "something else")])
        assert keys(memory.search(query)) == ["a"]
        memory.forget("a")
        assert memory.search(query) == []


@pytest.mark.parametrize("languages", ["de", ["klingon"], [""], [f"x{n}" for n in range(9)], 7])
def test_an_unknown_language_is_refused(home, languages):
    with pytest.raises(unghost.InvalidInput):
        unghost.open(home, languages=languages)
    assert not home.exists()


def test_a_fields_name_is_no_hit_unless_it_is_all_that_is_said(memory):
    memory.write_many([("a", {"content": "likes tea"}), ("b", {"diet": {"vegan": True, "kosher": False}})])
    assert memory.search("my parcel's contents") == memory.search("kosher") == []
    assert keys(memory.search("vegan")) == ["b"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("query", ["ann.lee@example.org", "who is Ann Lee?"])
def test_the_exact_phrase_comes_first(memory, order, query):
    memory.write_many([("k1", "ann.lee@example.org"), ("k2", "lee.ann@example.org")][::order])
    assert keys(memory.search(query)) == ["k1", "k2"]


def test_words_at_the_ends_of_two_records_are_no_phrase(memory):
    memory.write_many([("k", "x ann"), ("lee", "x y"), ("j", "x ann"), ("x", "y lee")])
    assert len({round(hit.score, 9) for hit in memory.search("ann lee")}) == 1


def test_fusion_is_right_among_two_records(memory):
    memory.write("car", "The user drives a Tesla Model 3 to work", vector=[0.45, 0.893, 0])
    memory.write("fun", "The user likes audiobooks", vector=[0.32, 0, 0.947])
    first, second = memory.search("user vehicle", vector=[1, 0, 0])
    assert (first.key, first.score > second.score) == ("car", True)


def test_a_floor_leaves_out_what_is_not_near(home):
    with unghost.open(home, embed=bag) as memory:
        memory.write_many((f"k{n}", f"hobby{n} on Sundays") for n in range(12))
        assert len(memory.search("passport number")) == 10
        assert memory.search("passport number", min_similarity=0.3) == []
        assert keys(memory.search("hobby3", min_similarity=0.3)) == ["k3"]


@pytest.mark.parametrize(
    "options",
    [
        {"query": "tea", "min_similarity": 0.3},
        {"vector": [1], "min_similarity": 2},
        {"vector": [1], "min_similarity": float("nan")},
        {"neighbours": True},
        {"query": "tea", "neighbours": "no"},
        {"query": "tea", "rerank": "model"},
        {"query": "tea", "rerank": lambda query, hits: [1, 2, 3]},
        {"query": "tea", "rerank": lambda query, hits: None},
    ],
)
def test_an_option_that_cannot_apply_is_an_error(memory, options):
    memory.write("k", "tea")
    with pytest.raises(unghost.InvalidInput):
        memory.search(**options)


def test_neighbours_bring_the_answer_that_follows_a_question(memory):
    for key, text in enumerate(["Hello", "Where did you go on holiday?", "Lisbon!", "Lovely"]):
        memory.write(f"t{9 - key}", text, namespace="chat/1")
        memory.write(f"other{key}", "Unrelated", namespace="chat/2")
    memory.write("t7", "Porto!", namespace="chat/1")
    assert keys(memory.search("holiday")) == ["t8"]
    assert keys(memory.search("holiday", neighbours=True)) == ["t8", "t7", "t9"]
    memory.forget("t8", namespace="chat/1")
    assert memory.search("holiday", neighbours=True) == []


def test_in_a_conversation_a_turn_that_is_like_all_others_counts_for_less(memory):
    for number in range(20):
        memory.write(f"thanks{number}", "Thanks, Ann!", namespace=f"chat/{number}", vector=[1, 0])
    memory.write("fact", "I took up the cello", namespace="chat/fact", vector=[0, 1])
    assert "fact" not in keys(memory.search(vector=[0.8, 0.6]))
    assert keys(memory.search(vector=[0.8, 0.6], neighbours=True))[0] == "fact"
    assert keys(memory.search("hobby", vector=[0.8, 0.6], neighbours=True))[0] == "fact"
    assert "fact" not in keys(memory.search(vector=[0.8, 0.6], neighbours=True, min_similarity=0.7, limit=None))


def test_neighbours_need_no_vectors_in_the_records(memory):
    memory.write("a", "tea")
    assert keys(memory.search("tea", vector=[1, 0], neighbours=True)) == ["a"]


def test_a_reranker_sees_more_than_the_limit_and_has_the_last_word(memory):
    memory.write_many((f"k{n}", "tea " + "x " * n) for n in range(20))
    assert keys(memory.search("tea", limit=2, rerank=lambda query, hits: hits[::-1])) == ["k19", "k18"]
    by_length = memory.search("tea", limit=1, rerank=lambda query, hits: np.float32([len(hit.value) for hit in hits]))
    assert [(hit.key, hit.score) for hit in by_length] == [("k19", 42.0)]


def test_what_is_forgotten_while_a_reranker_works_is_not_returned(memory):
    memory.write_many([("a", "tea"), ("b", "green tea")])
    assert keys(memory.search("tea", rerank=lambda query, hits: memory.forget("a") and hits)) == ["b"]


def test_a_fact_at_the_end_of_a_long_text_is_found_with_its_passage(home):
    with unghost.open(home, embed=bag) as memory:
        memory.write_many([("gone", FILLER), ("long", f"{FILLER} {FACT}"), ("short", "The gym opens at six")])
        [query] = bag(["Her locker code"])
        for asked in ({"vector": query}, {"query": "locker"}):
            best = memory.search(**asked)[0]
            assert (best.key, FACT in best.passage, len(best.passage) <= 500) == ("long", True, True)
        memory.forget("gone")
        memory.forget("short")
        assert memory.search(vector=query, min_similarity=0.25)[0].key == "long"


def test_no_piece_outlives_the_text_that_it_was_made_of(home):
    with unghost.open(home, embed=bag) as memory:
        memory.write("k", {"notes": FILLER, "secret": FACT})
        before = copy_of(home / "data")
        assert all(each["pieces"] for each in payloads(before, home / "keys"))
        memory.redact("k", "secret")
        memory.write("m", f"{FILLER} Zelda Quill")
        memory.forget_mentions("Zelda Quill", everywhere=True)
        assert list(payloads(before, home / "keys")) == []
        assert not any("pieces" in each for each in payloads(home / "data", home / "keys"))


@pytest.mark.parametrize("text", ["x" * 5000, "word " * 100_000, FILLER, "。".join(["猫" * 30] * 90)])
def test_pieces_leave_nothing_out(text):
    assert "".join("".join(pieces.of(text)).split()) == "".join(text.split())
    assert len(pieces.to_embed(text)) <= 64


def test_the_command_takes_the_options(cli):
    for key, text in (("a", "Wie viele Kinder?"), ("b", "Zwei")):
        cli("write", key, text)
    assert cli("search", "Kind").code == 1
    found = cli("search", "Kind", "--language", "de", "--neighbours", "--json").json
    assert [hit["key"] for hit in found] == ["a", "b"]
    assert "needs a vector" in cli("search", "Zwei", "--min-similarity", "0.3").err


class Limited:
    """It refuses a batch of over 100 texts, a text of over 3,000 characters, and one word."""

    def __init__(self):
        self.calls, self.queries, self.is_down = [], [], False

    def embed_documents(self, texts):
        self.calls.append(texts)
        if self.is_down or len(texts) > 100 or any(len(text) > 3000 or "poison" in text for text in texts):
            raise RuntimeError(f"Refused: {texts}")
        return bag(texts)

    def embed_query(self, text):
        self.queries.append(text)
        return bag([text])[0]


@pytest.mark.parametrize("embedded_by", ["the write", "the search"])
def test_one_record_that_fails_fails_no_other(home, caplog, embedded_by):
    model = Limited()
    items = [*((f"k{n}", f"note{n}") for n in range(300)), ("bad", "poison ivy"), ("long", f"{FILLER * 20} {FACT}")]
    with unghost.open(home, embed=model if embedded_by == "the write" else None) as memory:
        memory.write_many(items)
    with unghost.open(home, embed=model) as memory, caplog.at_level(logging.WARNING):
        assert [memory.search(query)[0].key for query in ("note7", "ivy", "locker code")] == ["k7", "bad", "long"]
        model.calls.clear()
        assert len(memory.search(vector=bag(["x"])[0], limit=None)) == 301
        assert model.calls == []
    assert model.queries == ["note7", "ivy", "locker code"]
    assert "refused 1 record" in caplog.text
    assert "poison" not in caplog.text


def test_a_passing_failure_cuts_no_text(home):
    failures = [TimeoutError()]

    def embed(texts):
        if failures:
            raise failures.pop()
        return bag(texts)

    with unghost.open(home, embed=embed) as memory:
        memory.write("k", "word " * 140 + "zebra")
        assert keys(memory.search(vector=bag(["zebra"])[0], min_similarity=0.5)) == ["k"]


@pytest.mark.parametrize("answer", [[2, 0, 1], {0: 0.5, 1: 0.7, 2: 0.1}])
def test_a_rerankers_positions_are_not_taken_for_scores(memory, answer):
    memory.write_many((key, "tea") for key in "abc")
    with pytest.raises(unghost.InvalidInput):
        memory.search("tea", rerank=lambda query, hits: answer)


def test_an_embedder_that_is_down_fails_the_write_at_once(home):
    model = Limited()
    model.is_down = True
    with unghost.open(home, embed=model) as memory:
        with pytest.raises(RuntimeError, match="Refused"):
            memory.write_many((f"k{n}", "tea") for n in range(50))
        assert (len(model.calls), memory.records()) == (2, [])


def test_both_sides_and_a_reranker_may_be_async(home):
    class Sides:
        async def embed_documents(self, texts):
            return bag(texts)

        async def embed_query(self, text):
            return bag([text.replace("drink", "tea")])[0]

    async def first(query, hits):
        return hits[:1]

    async def main():
        async with unghost.aopen(home, embed=Sides(), languages=["de"]) as memory:
            await memory.write_many([("a", "tea"), ("b", "shoes")])
            return await memory.search("drink", rerank=first)

    assert keys(asyncio.run(main())) == ["a"]


def test_a_hit_that_is_redacted_at_every_try_is_still_found(memory, other, monkeypatch):
    memory.write("k", {"text": "tea", "a": 1, "b": 1, "c": 1})
    fields, real = ["a", "b", "c"], searcher._hits

    def overtaken(*arguments):
        if fields:
            other.redact("k", [fields.pop()])
        return real(*arguments)

    monkeypatch.setattr(searcher, "_hits", overtaken)
    assert keys(memory.search("tea")) == ["k"]


def test_a_floor_of_one_finds_the_same_vector(memory):
    vectors = np.random.default_rng(0).normal(size=(20, 384))
    memory.write_many({"key": f"k{n}", "value": n, "vector": each} for n, each in enumerate(vectors))
    assert [keys(memory.search(vector=each, min_similarity=1)) for each in vectors] == [[f"k{n}"] for n in range(20)]
