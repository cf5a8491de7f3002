"""Forgetting by a list or a condition, and listing a page at a time."""

import shlex

import pytest


@pytest.fixture(autouse=True)
def notes(memory):
    memory.write_many([("a", {"n": 1}), ("b/1", {"n": 2}), ("c", {"n": 3})], namespace="u/ann", subjects=["ann"])
    memory.write("a", {"n": 1}, namespace="u/bob", subjects=["bob"])


@pytest.mark.parametrize(
    ("what", "count"),
    [(["a", "b/1"], 2), (["--filter", '{"n": {"lt": 3}}'], 2), (["--before", "4000-01-01T00:00Z"], 3)],
)
def test_several_go_only_after_a_yes(cli, memory, what, count):
    assert "--yes" in cli("forget", *what, "--ns", "u/ann").err
    assert memory.count() == 4
    ran = cli("forget", *what, "--ns", "u/ann", "--yes", "--json")
    assert (ran.json["status"], ran.json["count"]) == ("erased", count)
    assert memory.count("u/bob") == 1


@pytest.mark.parametrize(
    "what",
    [
        ["--filter", "{}"],
        ["--filter", ""],
        ["--filter", "null", "--subject", "ann"],
        ["--before", ""],
        ["a", "--filter", '{"n": 1}'],
        ["a", "c", "--subject", "ann"],
        ["--filter", '{"n": 1}', "--block"],
        ["--filter", '{"n": 1}', "--mentions", "something"],
    ],
)
def test_a_condition_is_never_dropped(cli, memory, what):
    assert cli("forget", *what, "--ns", "u/ann", "--yes").code == 2
    assert memory.count() == 4


def test_a_page_says_how_to_go_on(cli):
    after = []
    for expected in ("b/1", "c", "a"):
        after = shlex.split(cli("list", "--limit", 1, *after).err.partition("Go on with")[2])
        assert cli("list", "--json", *after).json[0]["key"] == expected


def test_counts_and_names(cli):
    assert cli("list", "--count", "--ns", "u/ann").out == "3\n"
    assert cli("list", "--namespaces", "--after", "u/ann").out == "u/bob\n"
    assert cli("list", "--subjects", "--json").json == ["ann", "bob"]
    assert cli("list", "--subjects", "--count").code == 2


def test_pages_of_receipts(cli, memory):
    ids = [memory.forget("none").id for _ in range(3)]
    assert [each["id"] for each in cli("receipts", "--after", ids[0], "--limit", 1, "--json").json] == [ids[1]]
