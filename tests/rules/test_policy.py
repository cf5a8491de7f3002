"""Which settings hold in a namespace, and what a wrong one is told."""

import tomllib
from contextlib import nullcontext
from itertools import permutations

import pytest

from unghost import InvalidInput
from unghost.rules.policy import parse_policy

from support import DAY


def policy(text):
    return parse_policy(tomllib.loads(text))


def labels(namespace):
    return tuple(namespace.split("/")) if namespace else ()


@pytest.mark.parametrize(
    ("namespace", "ttl", "max_age"),
    [
        ("", 1, 100),
        ("users", 1, 100),
        ("usersx/a", 1, 100),
        ("Users/a", 1, 100),
        ("users/a", 2, 100),
        ("users/*", 2, 100),
        ("users/a/deep/down", 2, 100),
        ("users/ren\u00e9", 2, 50),
        ("users/a/profile", None, 100),
        ("users/ren\u00e9/profile/x", None, 50),
    ],
)
def test_each_setting_comes_from_the_most_specific_table_that_names_it(namespace, ttl, max_age):
    found = policy("""
        ttl = "1s"
        max_age = "100s"
        [namespaces."users/*/profile"]
        ttl = false
        [namespaces."users/rene\u0301"]
        max_age = "50s"
        [namespaces."users/*"]
        TTL = "2s"
    """).settings(labels(namespace))
    assert (found.ttl, found.max_age) == (ttl, max_age)


def test_the_order_of_the_tables_decides_nothing():
    rising = ["a/b", "*/*/*", "a/*/*", "*/b/c", "a/*/c", "a/b/c"]
    for at in range(len(rising) - 1):
        for names in permutations(rising[at : at + 2]):
            tables = {name: {"owner": name} for name in names}
            assert parse_policy({"namespaces": tables}).settings(("a", "b", "c")).owner == rising[at + 1]


def test_everything_inherited_can_be_switched_off():
    on = {"ttl": "1d", "renew_on_read": True, "promote_after_reads": 2, "max_age": "1y", "deadline": "9d", "owner": "x"}
    found = parse_policy(on | {"namespaces": {"a": dict.fromkeys(on, False), "b": {"ttl": "Off"}}})
    assert found.settings(("a",)) == parse_policy({}).settings(())
    assert found.settings(("b",)) == found.settings(())._replace(ttl=None)


def test_no_setting_reaches_a_reserved_namespace():
    found = policy('ttl = "1d"\n[namespaces."*"]\nmax_age = "1d"')
    assert found.settings(("", "cases")) == parse_policy({}).settings(())


def test_a_forget_gets_the_strictest_terms_of_its_namespaces():
    found = policy("""
        scope = "visibility"
        owner = "platform"
        [namespaces.eu]
        scope = "erasure"
        deadline = "30d"
        [namespaces.kids]
        owner = "safety"
        deadline = "2d"
    """)
    assert found.terms() == found.terms([("us",), ("", "cases")]) == ("visibility", "platform", None)
    assert found.terms([("us",), ("eu", "x")]) == ("erasure", "platform", 30 * DAY)
    assert found.terms([("eu",), ("kids",), ()]) == ("erasure", "safety", 2 * DAY)
    assert (found.terms_vary, policy('owner = "x"\n[namespaces.a]\nttl = "1d"').terms_vary) == (True, False)


@pytest.mark.parametrize(
    ("renewed", "timed", "accepted"),
    [("a/b", "a", True), ("a", "a/b", True), ("*/b", "a/*", True), ("a/b", "a/c", False), ("*/b", "a/c/d", False)],
)
def test_renewal_needs_a_ttl_in_some_namespace_that_it_reaches(renewed, timed, accepted):
    tables = {renewed: {"renew_on_read": True}, timed: {"ttl": "1d"}, "z/z": {"ttl": "1d"}}
    with nullcontext() if accepted else pytest.raises(InvalidInput, match="no 'ttl' to renew by"):
        parse_policy({"namespaces": tables})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('max-age = "1d"', "mean 'max_age'"),
        ("[namespaces.a]\n[namespaces.alice]\nrenew_on_reads = true", "table 2: .* mean 'renew_on_read'"),
        ('[namespace."alice"]\nttl = "1d"', "mean 'namespaces'"),
        ('["users/alice"]\nttl = "1d"', r'like \[namespaces."a/b"\]'),
        ('[namespaces.users.alice]\nttl = "1d"', r'like \[namespaces."a/b"\]'),
        ('[[namespaces]]\nttl = "1d"', "one table for each"),
        ('[namespaces]\nttl = "1d"', "one table for each"),
        ('[namespaces.alice]\nwitness_limit = "1d"', "above the first table"),
        ('[namespaces."alice/"]', "label is empty"),
        ('[namespaces."users / alice"]', "space around"),
        ('[namespaces."alice*"]', "one whole label"),
        ('[namespaces."alice/**"]', "one whole label"),
        ('[namespaces."\u00e9"]\n[namespaces."e\u0301"]', "same name"),
        ("ttl = 30", "number and a unit"),
        ("max_age = 0", "number and a unit"),
        ('max_age = "0d"', "more than zero"),
        ('max_age = "6M"', "minutes or months"),
        ("ttl = true", "number and a unit"),
        ("promote_after_reads = 0", "from 1"),
        ("promote_after_reads = true", "from 1"),
        ('ttl = "1d"\nrenew_on_read = "false"', "without quotes"),
        ('[namespaces.alice]\nrenew_on_read = true\n[namespaces.bob]\nttl = "1d"', "no 'ttl'"),
    ],
)
def test_a_wrong_setting_is_explained_without_naming_a_namespace(text, message):
    with pytest.raises(InvalidInput, match=message) as raised:
        policy(text)
    assert "alice" not in str(raised.value)
