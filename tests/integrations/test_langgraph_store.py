"""UnghostStore through LangGraph's own calls."""

import asyncio
import logging
import subprocess
import sys
import threading
from types import MappingProxyType

import pytest

import unghost

from support import all_bytes, contents, copy_of, everything_in, problems, put_back, set_policy
from support.reader import recoverable

pytest.importorskip("langgraph.store.base")

from langgraph.store.base import GetOp, InvalidNamespaceError, ListNamespacesOp, MatchCondition, PutOp, SearchOp

from unghost.integrations.langgraph import UnghostStore

ALICE, BOB = ("users", "alice"), ("users", "bob")
HOME, BEES = {"text": "Lives on Alder Lane"}, {"text": "Keeps bees on the roof"}
TOPICS = [("lane", "address"), ("bees", "insects"), ("tea", "drink")]


class Topics:
    """An embedder that knows three pairs of synonyms, and notes what it was shown."""

    def __init__(self):
        self.seen = []

    def __call__(self, texts):
        self.seen += texts
        return [[0.01, *(float(any(word in text.lower() for word in topic)) for topic in TOPICS)] for text in texts]


@pytest.fixture
def store(memory):
    return UnghostStore(memory, subjects=lambda namespace, key, value: namespace[1:2])


@pytest.fixture
def embedder():
    return Topics()


@pytest.fixture
def semantic(home, clock, embedder):
    with unghost.open(home, embed=embedder, clock=clock) as memory:
        yield UnghostStore(memory)


def keys(items):
    return [item.key for item in items]


def expiry(memory, clock, key="home"):
    expires_at = memory.get(key, namespace=ALICE).expires_at
    return expires_at and (expires_at - clock()) / 60


@pytest.mark.parametrize("how", ["delete", "namespace", "subject"])
def test_nothing_yields_a_forgotten_item(semantic, home, how):
    memory = semantic._memory
    store = UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])
    store.put(ALICE, "home", {"text": "Lived on Birch Lane"}, ttl=60)
    earliest = copy_of(home / "data")
    store.put(ALICE, "home", HOME, ttl=60)
    store.put(BOB, "hobby", BEES)
    assert store.search(("users",), query="address")[0].value == HOME
    earlier = copy_of(home / "data")

    {
        "delete": lambda: store.delete(ALICE, "home"),
        "namespace": lambda: memory.forget_namespace(ALICE),
        "subject": lambda: memory.forget_subject("alice"),
    }[how]()

    assert [(receipt.status, receipt.count) for receipt in memory.receipts()] == [("erased", 1)]
    assert store.get(ALICE, "home") is None
    assert keys(store.search(())) == keys(store.search((), query="address")) == ["hobby"]
    assert store.list_namespaces() == [BOB]
    assert recoverable(earliest, home / "keys") == []
    assert recoverable(earlier, home / "keys") == [BEES]
    assert b"Alder" not in all_bytes(home)
    assert problems(memory) == []


def test_items_are_ordinary_records(store, memory, clock):
    store.put(ALICE, "home", MappingProxyType({"text": "Lived on Birch Lane"}))
    clock.advance(5)
    store.put(ALICE, "home", HOME, ttl=5)
    memory.write("hobby", BEES, namespace="users/bob")

    assert contents(memory) == {"users/alice/home": HOME, "users/bob/hobby": BEES}
    assert memory.get("home", namespace=ALICE).subjects == ("alice",)
    assert store.get(BOB, "hobby").value == BEES
    item = store.get(ALICE, "home")
    assert (item.created_at.timestamp(), item.updated_at.timestamp()) == (clock() - 5, clock())


def test_a_label_with_a_slash_is_one_label(store):
    store.put(("users/alice",), "home", HOME)
    assert store.search(("users",)) == []
    assert store.list_namespaces() == [("users/alice",)]


def test_other_records_are_not_items_and_do_not_shorten_a_page(store, memory, clock):
    store.put(BOB, "hobby", BEES)
    store.put(BOB, "other", BEES)
    clock.advance(1)
    memory.write_many([(str(number), BEES) for number in range(30)], namespace=("langgraph", "thread"))
    memory.write_many([("text", "bees"), ("list", ["bees"]), ("zero", 0)], namespace=ALICE)
    memory.write("rootless", BEES)

    for asked in ({}, {"query": "bees"}, {"filter": BEES}, {"filter": {"absent": None}}):
        pages = [keys(store.search((), limit=1, offset=offset, **asked)) for offset in range(3)]
        assert sorted(pages) == [[], ["hobby"], ["other"]]
    assert store.search(("langgraph",)) == store.list_namespaces(prefix=("langgraph",)) == []
    assert store.list_namespaces() == store.list_namespaces(prefix=("*",)) == [BOB]
    assert store.get(("langgraph", "thread"), "1") is store.get(ALICE, "text") is store.get((), "rootless") is None

    store.delete(("langgraph", "thread"), "1")
    with pytest.raises(InvalidNamespaceError):
        store.batch([PutOp(("langgraph", "thread"), "1", HOME)])
    assert memory.read("1", namespace=("langgraph", "thread")) == BEES


def test_a_batch_runs_in_order(store):
    get = GetOp(ALICE, "home")
    ops = [get, PutOp(ALICE, "home", BEES), PutOp(ALICE, "home", HOME), get, PutOp(ALICE, "home", None), get]
    results = store.batch(iter([*ops, SearchOp(()), ListNamespacesOp()]))
    assert [getattr(result, "value", result) for result in results] == [None, None, None, HOME, None, None, [], []]


def test_without_an_embedder_a_query_matches_words(store):
    store.put(ALICE, "home", HOME, index=False)
    store.put(BOB, "hobby", BEES, index=["text"])
    [found] = store.search(("users",), query="keeping a bee")
    assert (found.key, found.score > 0) == ("hobby", True)
    assert keys(store.search((), query="lane")) == ["home"]
    assert len(store.search((), query=" ")) == 2


def test_index_chooses_what_the_embedder_sees(semantic, embedder):
    semantic.batch(
        [
            PutOp(ALICE, "off", {"text": "Secret lane"}, index=False),
            PutOp(ALICE, "paths", {"text": "Secret lane", "likes": [{"what": "tea"}]}, index=["likes[*].what"]),
            PutOp(ALICE, "no-text", {"text": "Secret lane"}, index=["missing"]),
            PutOp(ALICE, "no-paths", {"text": "Secret lane"}, index=[]),
            PutOp(ALICE, "whole", BEES),
        ]
    )
    found = semantic.search(ALICE, query="a drink")
    assert [(item.key, round(item.score, 2)) for item in found] == [("paths", 1), ("whole", 0)]
    assert len(semantic.search(ALICE)) == 5
    assert [text for text in embedder.seen if "Secret" in text] == []

    semantic.put(ALICE, "paths", {"likes": "tea"}, index=False)
    assert keys(semantic.search(ALICE, query="a drink")) == ["whole"]


def test_a_later_embedder_is_not_shown_what_index_kept_out(store, semantic, embedder):
    store.put(ALICE, "paths", {"text": "Secret lane", "likes": "tea"}, index=["likes"])
    store.put(ALICE, "whole", BEES)
    assert keys(semantic.search(ALICE, query="insects")) == ["whole"]
    assert [text for text in embedder.seen if "Secret" in text] == []


@pytest.mark.parametrize("read", [lambda s, **o: s.get(ALICE, "home", **o), lambda s, **o: s.search(ALICE, **o)])
def test_a_read_restarts_the_ttl_and_never_revives(store, memory, clock, read):
    store.put(ALICE, "home", HOME, ttl=10)
    written = memory.get("home", namespace=ALICE)
    for _ in range(3):
        clock.advance(9 * 60)
        assert read(UnghostStore(memory))
        assert expiry(memory, clock) == 10
    assert memory.get("home", namespace=ALICE).updated_at == written.updated_at

    clock.advance(9 * 60)
    assert read(store, refresh_ttl=False)
    assert expiry(memory, clock) == 1
    clock.advance(60)
    assert not read(store)
    assert store.list_namespaces() == []
    assert memory.sweep().expired == 1


def test_a_search_refreshes_only_its_page(store, memory, clock):
    for key in "abc":
        store.put(ALICE, key, HOME, ttl=10)
        clock.advance(60)
    assert keys(store.search(ALICE, offset=1, limit=1)) == ["b"]
    assert [expiry(memory, clock, key) for key in "abc"] == [7, 10, 9]


def test_each_put_decides_the_ttl_anew(store, memory, clock):
    store.put(ALICE, "home", HOME, ttl=10)
    store.put(ALICE, "home", HOME, ttl=0.5)
    assert store.get(ALICE, "home")
    assert expiry(memory, clock) == 0.5
    store.put(ALICE, "home", HOME)
    assert store.get(ALICE, "home")
    assert expiry(memory, clock) is None

    store.batch([PutOp(ALICE, key, HOME, ttl=ttl) for key, ttl in [("a", 1), ("a", None), ("b", None), ("b", 2)]])
    assert [expiry(memory, clock, key) for key in "ab"] == [None, 2]


def test_a_put_neither_lifts_the_policys_ttl_nor_counts_as_a_read(home, clock):
    set_policy(home, 'ttl = "30m"\npromote_after_reads = 2\n')
    with unghost.open(home, clock=clock) as memory:
        store = UnghostStore(memory)
        for ttl in (None, None, 1, None, None):
            store.put(ALICE, "home", HOME, ttl=ttl)
            assert [(record.expires_at - clock()) / 60 for record in memory.records()] == [ttl or 30]
        store.put(ALICE, "home", HOME, ttl=1)
        assert store.get(ALICE, "home")
        assert memory.records()[0].expires_at is not None


def test_ttl_config_is_honoured(store, memory, clock):
    store.ttl_config = {"default_ttl": 10, "refresh_on_read": False}
    store.put(ALICE, "home", HOME)
    clock.advance(60)
    assert store.get(ALICE, "home")
    assert expiry(memory, clock) == 9


def test_no_read_changes_an_expiry_that_the_memory_set(store, memory, clock):
    memory.write("native", HOME, namespace=ALICE, ttl="10m")
    for key in ("rewritten", "longer"):
        store.put(ALICE, key, HOME, ttl=30)
    memory.write("rewritten", HOME, namespace=ALICE, ttl="10m")
    memory.renew("longer", "60m", namespace=ALICE)
    clock.advance(60)
    assert len(store.search(ALICE)) == 3
    assert [expiry(memory, clock, key) for key in ("native", "rewritten", "longer")] == [9, 9, 59]


def test_an_item_that_got_a_new_key_is_still_refreshed(store, memory, clock):
    store.put(ALICE, "home", {"text": "nobody"}, ttl=10)
    store.put(ALICE, "home", HOME, ttl=10)
    ref = memory.get("home", namespace=ALICE).ref
    memory.forget_mentions("nobody", everywhere=True)
    clock.advance(300)
    store.get(ALICE, "home")
    assert (memory.get("home", namespace=ALICE).ref != ref, expiry(memory, clock, "home")) == (True, 10)


def test_a_refused_put_changes_nothing(store, memory, clock):
    store.put(ALICE, "home", HOME, ttl=10)
    memory.forget_subject("bob", block=True)
    with pytest.raises(unghost.WriteRefused):
        store.batch([PutOp(ALICE, "home", BEES), PutOp(BOB, "hobby", BEES)])
    assert (contents(memory), expiry(memory, clock)) == ({"users/alice/home": HOME}, 10)


def test_an_incomplete_delete_is_logged_without_a_name(home, caplog):
    with unghost.open(home) as memory:
        UnghostStore(memory).put(ALICE, "home", HOME)
    earlier = copy_of(home / "data")
    with unghost.open(home) as memory:
        memory.write("other", 1), memory.forget("other")
    put_back(earlier, home / "data")
    with unghost.open(home) as memory, caplog.at_level(logging.WARNING):
        UnghostStore(memory).delete(ALICE, "home")
    assert "unverified" in caplog.text
    assert "alice" not in caplog.text


@pytest.mark.parametrize(
    "op",
    [
        PutOp(("alice@example.com",), "home", HOME),
        PutOp((), "alice", HOME),
        PutOp("alice", "home", HOME),
        PutOp(ALICE, "", HOME),
        PutOp(ALICE, "home", "alice"),
        PutOp(ALICE, "home", {"alice": {1}}),
        PutOp(ALICE, "home", HOME, index="alice"),
        PutOp(ALICE, "home", HOME, index=True),
        *(PutOp(ALICE, "home", HOME, ttl=ttl) for ttl in (0, -1, "1h", True, float("nan"), 1e99)),
        GetOp(("alice", 1), "home"),
        SearchOp(ALICE, limit=-1),
        SearchOp(ALICE, offset=None),
        SearchOp(ALICE, query=["alice"]),
        SearchOp(ALICE, query="alice" * 10**5),
        SearchOp(ALICE, query="alice\ud800"),
        SearchOp(ALICE, filter={"a": {"$alice": 1}}),
        ListNamespacesOp((MatchCondition("alice", ALICE),)),
        ListNamespacesOp(max_depth=-1),
        "alice",
    ],
    ids=lambda op: type(op).__name__,
)
def test_bad_input_is_refused_without_quoting_it(semantic, embedder, op):
    with pytest.raises(unghost.InvalidInput) as raised:
        semantic.batch([op])
    assert "alice" not in everything_in(raised.value)
    assert semantic._memory.records() == []
    assert [text for text in embedder.seen if "alice" in text] == []


def test_bad_arguments(memory):
    for arguments in ({"memory": "./memory"}, {"memory": memory, "subjects": ["alice"]}):
        with pytest.raises(unghost.InvalidInput):
            UnghostStore(**arguments)


def test_async_calls_stay_off_the_loop(home):
    threads = set()

    def subjects(namespace, key, value):
        threads.add(threading.current_thread())
        return []

    async def run():
        async with unghost.aopen(home) as memory:
            store = UnghostStore(memory, subjects=subjects)
            await asyncio.gather(store.aput(ALICE, "home", HOME, ttl=5), store.aput(BOB, "hobby", BEES))
            assert (await store.aget(ALICE, "home")).value == HOME
            await store.adelete(ALICE, "home")
            return keys(await store.asearch(())), await store.alist_namespaces()

    assert asyncio.run(run()) == (["hobby"], [BOB])
    assert threads
    assert threading.current_thread() not in threads


def test_without_langgraph_the_error_names_the_extra():
    code = "import sys; sys.modules['langgraph'] = None; import unghost.integrations.langgraph"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtra" in ran.stderr
    assert "the extra 'langgraph'" in ran.stderr
