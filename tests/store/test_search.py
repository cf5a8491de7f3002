import math
import random

import numpy as np
import pytest

import unghost
from unghost.store.search import words
from unghost.store.search.keywords import rank

from support import all_bytes, damage_slot, everything_in


def keys(found):
    return [record.key for record in found]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("She was running late", "runs"),
        ("Café Müller", "cafe muller"),
        ("cafe", "CAFÉ"),
        ("Cafe\u0301", "café"),
        ("Straße", "strasse"),
        ("Łódź and Tromsø", "lodz"),
        ("\uff34\uff4f\uff4b\uff59\uff4f", "tokyo"),
        ("我住在北京的海淀区", "北京"),
        ("我养了一只猫", "猫"),
        ("東京タワーに行きました", "タワー"),
        ("서울에서 살아요", "서울"),
        ("ฉันชอบกาแฟมาก", "กาแฟ"),
        ("मुझे चाय पसंद है", "चाय"),
        ("買了iPhone手機", "iphone"),
        ("Живу в Москве", "москве"),
        ("America/Denver", "denver"),
        ("favourite_food", "food"),
        ("The Who", "the who"),
        ({"address": {"zip": 80203}}, "80203"),
    ],
)
def test_keywords_find_what_a_person_means(memory, text, query):
    memory.write_many([("k1", text), ("k2", "unrelated words, 上海 and चीनी")])
    assert keys(memory.search(query)) == ["k1"]


def test_stop_words_match_nothing_beside_other_words(memory):
    memory.write_many([("k1", "what is the plan"), ("k2", "green tea"), ("tea-time", 4)])
    assert set(keys(memory.search("what is the tea"))) == {"k2", "tea-time"}
    assert memory.search("") == memory.search("?!") == memory.search("coffee") == []


def test_scores_are_bm25():
    rng = random.Random(1)
    texts = [rng.choices(["tea", "cat", "oslo", "red", "sky", "map"], k=rng.randint(0, 9)) for _ in range(40)]
    mean = sum(map(len, texts)) / 40

    def part(word, text):
        holders, times = sum(word in each for each in texts), text.count(word)
        rarity = math.log(1 + (40 - holders + 0.5) / (holders + 0.5))
        return rarity * times * 2.2 / (times + 1.2 * (0.25 + 0.75 * len(text) / mean))

    expected = [part("tea", text) + part("map", text) for text in texts]
    assert rank(
        "tea or or or or or or or or or maps or or or or or or or or or tea", [" ".join(text) for text in texts]
    ) == pytest.approx(expected)


def test_ascii_text_is_split_as_any_other():
    text = "".join(f"a{chr(code)}B " for code in range(128))
    assert [*words.words(text), "e"] == words.words(f"{text} é")


def test_vectors_are_ranked_by_exact_cosine(memory):
    vectors = np.random.default_rng(0).normal(size=(700, 24)).astype(np.float32)
    memory.write_many({"key": str(n), "value": n, "vector": vector} for n, vector in enumerate(vectors))
    memory.write("plain", "has no vector")
    cosines = vectors @ vectors[3] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[3])
    found = memory.search(vector=vectors[3])
    assert [record.value for record in found] == np.argsort(-cosines)[:10].tolist()
    assert [record.score for record in found] == pytest.approx(np.sort(cosines)[::-1][:10], abs=1e-5)
    assert len(memory.search(vector=vectors[3].tolist(), limit=None)) == 700


def test_extreme_vectors_give_finite_scores(memory):
    memory.write_many({"key": k, "value": 1, "vector": v} for k, v in [("zero", [0, 0]), ("huge", [3e38, 3e38])])
    assert [(r.key, round(r.score, 3)) for r in memory.search(vector=[1e-40, 1e-40])] == [("huge", 1), ("zero", 0)]


def test_a_namespace_matches_whole_labels_and_scores_do_not_depend_on_others(memory):
    memory.write("k", "green tea", namespace="acme")
    memory.write("k", "black tea", namespace="acme/sub")
    before = memory.search("green tea", namespace="acme")
    memory.write_many([(str(n), "green tea") for n in range(5)], namespace="acme-corp")
    assert memory.search("green tea", namespace="acme") == before
    assert [record.namespace for record in before] == [("acme",), ("acme", "sub")]
    assert memory.search("tea", namespace="acm") == []
    assert len(memory.search("tea")) == 7


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"n": 1}, "a"),
        ({"n": {"$ne": 1}}, "bcd"),
        ({"n": {"$gt": 1}}, "b"),
        ({"n": {"$gte": 1, "$lt": 2.5}}, "a"),
        ({"n": {"$lte": "9"}}, "c"),
        ({"n": None}, "d"),
        ({"in": {"city": "Oslo"}}, "d"),
        ({"tags": ("x", "y")}, "d"),
        ({"n": 1, "in": {"city": "Oslo"}}, ""),
        ({}, "abcde"),
    ],
)
def test_filters(memory, conditions, expected):
    values = [{"n": 1}, {"n": 2.5}, {"n": "3"}, {"in": {"city": "Oslo", "zip": 1}, "tags": ["x", "y"]}, "text"]
    memory.write_many(zip("abcde", values, strict=True))
    assert "".join(sorted(keys(memory.search(filter=conditions)))) == expected


def test_filters_apply_before_the_limit(memory):
    memory.write_many([(str(n), {"text": "tea tea tea"}) for n in range(300)], subjects=["bob"])
    memory.write("hers", {"text": "a long note that mentions tea once", "stars": 5}, subjects=["alice"])
    assert keys(memory.search("tea", subject="alice", limit=1)) == ["hers"]
    assert keys(memory.search("tea", filter={"stars": 5}, limit=1)) == ["hers"]
    assert memory.search("tea", limit=0) == []


def test_without_a_query_the_newest_come_first(memory, clock):
    for key in "abca":
        clock.advance(1)
        memory.write(key, 1)
    assert [(record.key, record.score) for record in memory.search()] == [("a", None), ("c", None), ("b", None)]
    assert memory.search(limit=1) == [memory.get("a")]


def test_a_hit_can_be_changed_without_changing_the_next(memory):
    memory.write("k", {"likes": ["tea"]})
    memory.search("tea")[0].value["likes"].clear()
    assert memory.search("tea")[0].value == {"likes": ["tea"]}


def test_an_expired_record_is_not_found_and_not_counted(memory, clock):
    memory.write("stays", "tea")
    alone = memory.search("tea")
    memory.write("goes", "tea and more", ttl="1h", vector=[1, 0])
    assert len(memory.search("tea", vector=[1, 0])) == 2
    clock.advance(3600)
    assert memory.search("tea") == alone
    assert memory.search(vector=[1, 0]) == []


def test_no_index_reaches_the_disk(memory, home):
    memory.write("k", "zebra crossing", vector=[0.25, 0.5, 0.75])
    assert memory.search("zebra", vector=[1, 1, 1])
    assert b"zebra" not in all_bytes(home)
    assert np.array([0.25, 0.5, 0.75], "<f4").tobytes() not in all_bytes(home)


def test_a_damaged_record_is_reported_and_its_neighbours_are_found(memory, home, caplog):
    damaged = memory.write("damaged", "tea")
    memory.write("whole", "tea")
    damage_slot(home, 0)
    with unghost.open(home) as reopened:  # A client of Vault has the page from before.
        assert keys(reopened.search("tea")) == ["whole"]
    assert damaged.id in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        {"query": ["secret"]},
        {"query": "secret" * 20_000},
        {"query": "secret\ud800"},
        {"vector": "secret"},
        {"vector": [float("nan")]},
        {"vector": np.zeros((2, 2))},
        {"vector": np.array(1.0)},
        {"limit": -1},
        {"limit": "secret"},
        {"filter": "secret"},
        {"filter": {"a": {"$secret": 1}}},
        {"filter": {"a": {"$gt": ["secret"]}}},
        {"filter": {"a": {"secret"}}},
        {"subject": ""},
        {"namespace": ""},
    ],
)
def test_bad_arguments(memory, arguments):
    with pytest.raises(unghost.InvalidInput) as raised:
        memory.search(**arguments)
    assert "secret" not in everything_in(raised.value)


def test_the_command(cli):
    cli("write", "drink", '{"text": "green teas", "stars": 5}', "--parse-json", "--ns", "users/alice")
    cli("write", "drink", "black tea", "--ns", "users/bob")
    assert len(cli("search", "tea", "--json").json) == 2
    assert [hit["namespace"] for hit in cli("search", "tea", "--filter", '{"stars": 5}', "--json").json] == [
        ["users", "alice"]
    ]
    assert "black tea" in cli("search", "tea", "--ns", "users/bob").out
    assert (cli("search", "coffee").code, cli("search", "tea", "--filter", "{").code) == (1, 2)
