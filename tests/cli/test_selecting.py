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


@pytest.mark.parametrize("how", [["--yes"], ["--dry-run"], ["--yes", "--json"]])
def test_a_key_that_finds_nothing_is_named(cli, how):
    ran = cli("forget", "a", "C", "b/1", "--ns", "u/ann", *how)
    assert (ran.code, ran.err.splitlines()[1:]) == (0, ["  C"])


def test_keys_that_were_all_found_get_no_caution_when_asked_again(cli):
    asked = ["forget", "a", "c", "--ns", "u/ann", "--yes", "--idempotency-token", "once"]
    assert [cli(*asked).err for _ in range(2)] == ["", ""]


def test_keys_without_their_namespace_get_the_hint(cli):
    assert "Name another with --ns" in cli("forget", "a", "c").err


def test_seconds_as_text_are_not_offered_as_a_time(cli):
    assert "seconds" not in cli("forget", "--before", "1900000000").err


def test_a_search_drops_no_filter_and_takes_no_wildcard(cli):
    assert cli("search", "a", "--filter", '{"n": 2}', "--filter", '{"n": 1}').code == 2
    assert "no wildcards" in cli("search", "*", "--filter", '{"n": 1}').err


@pytest.mark.parametrize("command", [["list"], ["list", "--namespaces"], ["list", "--subjects"], ["receipts"]])
def test_pages_of_odd_names_add_up_to_the_whole(cli, memory, command):
    for name in ("a\tb", "a\\tb", "\x7f", "/", "a/b", "[x]", '["a"]', "-x", " ", "'"):
        memory.write(name, 1, namespace=[name], subjects=[name])
        memory.forget("none")
    whole, seen, after = cli(*command, "--json").json, [], []
    for _ in whole:
        page = cli(*command, "--json", "--limit", 1, *after)
        seen, after = seen + page.json, shlex.split(page.err.partition("Go on with")[2])
    assert (seen, after) == (whole, [])


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (["a"], "not in --ns"),
        (["z/a"], "not in --ns"),
        (["ann", "--namespaces"], "not in --ns"),
        (["u/ann/b/1"], "slash"),
    ],
)
def test_a_place_that_would_repeat_or_skip_records_is_refused(cli, after, cause):
    assert cause in cli("list", "--ns", "u/ann", "--after", *after).err


def test_a_page_goes_on_after_a_record_that_is_gone(cli, memory):
    memory.forget("a", namespace="u/ann")
    assert [each["key"] for each in cli("list", "--ns", "u", "--after", "u/ann/a", "--json").json] == ["b/1", "c", "a"]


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
