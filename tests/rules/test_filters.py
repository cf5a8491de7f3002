"""What a filter matches, and that one which is not understood is an error."""

import random
from datetime import UTC, date, datetime

import pytest

from unghost import InvalidInput
from unghost.rules.filters import compile_filter, compile_for_forget

VALUES = {
    "a": {"n": 1, "plan": {"tier": "gold"}, "tags": ["tea", "Cats"], "at": "2030-01-01T23:30:00-02:00"},
    "b": {"n": 2, "plan.tier": "gold", "plan": {"tier": "tin"}, "tags": "teapot", "at": "2030-01-02T00:30:00Z"},
    "c": {"n": 3, "plan": {"tier": "tin"}, "pets": [{"name": "Rex"}, {"name": "Tom"}], "at": 1893456000, "OR": "Salem"},
    "d": {"clock": {"in": 9, "out": 17}, "$type": "shift", "star": "*"},
    "e": "a text",
}


def matching(conditions):
    test = compile_filter(conditions)
    return "".join(key for key, value in VALUES.items() if test(value))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"plan.tier": "gold"}, "ab"),
        ({"plan.tier": "tin"}, "c"),
        ({"pets.name": "Tom"}, "c"),
        ({"pets.0.name": "Rex", "pets.1.name": {"$ne": "Rex"}}, "c"),
        ({"tags": "tea"}, "a"),
        ({"tags": {"$ne": "tea"}}, "bcd"),
        ({"tags": ["tea", "Cats"]}, "a"),
        ({"tags": {"$in": ["Cats", "teapot"]}}, "ab"),
        ({"tags": {"$contains": "tea"}}, "ab"),
        ({"tags": {"$contains": "Cat"}}, ""),
        ({"tags": {"icontains": "cats"}}, "a"),
        ({"tags": {"icontains": "POT"}}, "b"),
        ({"n": {"$nin": [1, 3]}}, "bd"),
        ({"n": {"$in": []}}, ""),
        ({"$or": [{"n": 1}, {"$and": [{"n": {"$gt": 1}}, {"tags": None}]}]}, "ac"),
        ({"$not": {"n": 1}}, "bcd"),
        ({"OR": [{"n": 1}, {"n": 3}]}, "ac"),
        ({"AND": [{"n": {"gte": 2}}, {"NOT": [{"n": 3}, {"n": 4}]}]}, "b"),
        ({"n": {"in": [2, 3], "lt": 3}}, "b"),
        ({"AND": [{"tags": "*"}]}, "ab"),
        ({"tags": "*"}, ""),
        ({"star": "*"}, "d"),
        ({"star": {"$eq": "*"}}, "d"),
        ({"OR": "Salem"}, "c"),
        ({"clock": {"in": 9, "out": 17}}, "d"),
        ({"$type": "shift"}, "d"),
        ({"at": {"$gt": "2030-01-02T01:00:00Z"}}, "a"),
        ({"at": "2030-01-02T01:30:00+01:00"}, "b"),
        ({"at": {"$lt": datetime(2030, 1, 2, 1, tzinfo=UTC)}}, "bc"),
        ({"at": date(2030, 1, 1)}, "c"),
        ({"at": {"$gte": "2030-01-02"}}, "ab"),
    ],
)
def test_what_matches(conditions, expected):
    assert matching(conditions) == expected


def nested(depth):
    conditions = {"n": 1}
    for _ in range(depth):
        conditions = {"$not": conditions}
    return conditions


@pytest.mark.parametrize(
    "conditions",
    [
        {"$secret": [{"n": 1}]},
        {"$gt": 1},
        {"n": {"$secret": 1}},
        {"n": {"$gt": 1, "secret": 2}},
        {"n": {"gt": 1, "secret": 2}},
        {"n": {"in": "secret"}},
        {"n": {"$in": "secret"}},
        {"n": {"$gt": ["secret"]}},
        {"tags": {"$contains": ["secret"]}},
        {"$or": []},
        {"$or": {"n": "secret"}},
        {"OR": {"n": "secret"}},
        {"AND": [{"n": 1}, "secret"]},
        {"at": datetime.fromisoformat("2030-01-01")},
        {"at": [date(2030, 1, 1)]},
        {"n": float("nan")},
        {"n": {"secret"}},
        {1: "secret"},
        "secret",
        nested(100),
    ],
)
def test_what_is_not_understood_is_an_error_that_quotes_nothing(conditions):
    with pytest.raises(InvalidInput) as raised:
        matching(conditions)
    assert "secret" not in str(raised.value)


def test_the_deepest_filter_works():
    assert matching(nested(98)) == "a"


def test_the_answers_are_those_of_langgraph_s_sqlite_store():
    """SqliteStore casts between texts and numbers, and has no answer for `$ne` on a missing field."""
    sqlite = pytest.importorskip("langgraph.store.sqlite")
    chance = random.Random(18)
    pools = {"n": [-1, 0, 1, 2.5, 10], "s": ["", "a", "B", "ab", "é", "10", "9"], "b": [True, False]}

    def flat():
        return {name: chance.choice(pool) for name, pool in pools.items() if chance.random() < 0.8}

    def condition():
        name = chance.choice("nsb")
        field, operand = chance.choice(["", "in."]) + name, chance.choice(pools[name])
        how = chance.choice([None, "$eq", "$ne", *["$gt", "$gte", "$lt", "$lte"] * (name != "b")])
        if how in (None, "$eq") and chance.random() < 0.2:
            operand = None
        present = {"$nin": [None]} if how == "$ne" else {}
        return (field, {how: operand} if how else operand), (field, {how: operand} | present if how else operand)

    values, sizes = {str(n): flat() | {"in": flat()} for n in range(40)}, set()
    with sqlite.SqliteStore.from_conn_string(":memory:") as store:
        store.setup()
        for key, value in values.items():
            store.put(("all",), key, value)
        for _ in range(300):
            theirs, ours = map(dict, zip(*(condition() for _ in range(chance.randint(1, 3))), strict=True))
            expected = {item.key for item in store.search(("all",), filter=theirs, limit=100)}
            test = compile_filter(ours)
            assert {key for key, value in values.items() if test(value)} == expected, theirs
            sizes.add(len(expected))
    assert len(sizes) > 15


def test_another_stores_operator_is_an_error_and_a_field_of_that_name_is_not():
    test = compile_filter({"n": {"between": [1, 2]}})
    assert test({"n": {"between": [1, 2]}})
    with pytest.raises(InvalidInput, match="unknown"):
        test({"n": 1})


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"messages.text": {"$contains": "Denver"}}, True),
        ({"messages.text": {"$icontains": "denver"}}, True),
        ({"messages.tags": {"$contains": "tea"}}, False),
        ({"messages": {"by": "José"}}, True),
        ({"messages.by": {"$contains": "sé"}}, True),
    ],
)
def test_a_condition_reaches_into_each_item_of_a_list(conditions, expected):
    value = {"messages": [{"text": "Hello"}, {"text": "I live in Denver", "tags": ["teapot"], "by": "Jose\u0301"}]}
    assert compile_filter(conditions)(value) is expected


@pytest.mark.parametrize(
    "conditions",
    [{"or": [{"n": 1}]}, {"And": [{"n": 1}]}, {"n": {">": 1}}, {"n": {"GT": 1}}, {"n": {"!=": 1}}, {"n__gt": 1}],
)
def test_an_operator_in_another_spelling_is_an_error_unless_a_record_has_that_field(conditions):
    test = compile_filter(conditions)
    assert test(conditions)
    with pytest.raises(InvalidInput, match="unknown"):
        test({"n": 2})


def test_a_forget_takes_only_what_a_search_finds_and_all_of_that_is_taken_or_a_near_miss():
    chance, scalars = random.Random(0), [1, "1", 2.5, "a", "A ", True, "2030-01-01", "2031-01-01T00:00Z"]

    def condition(depth):
        if depth and chance.random() < 0.6:
            return {chance.choice(["$and", "$or", "$not"]): [condition(depth - 1) for _ in range(chance.randint(1, 2))]}
        name = chance.choice(["$eq", "$ne", "$lt", "$gte", "$contains", "$in", "$nin"])
        operand = chance.choice([each for each in scalars if each is not True])
        return {chance.choice(["a_b", "c"]): {name: [operand] if name in ("$in", "$nin") else operand}}

    seen = set()
    for _ in range(3000):
        wanted = condition(2)
        value = {name: chance.choice([*scalars, scalars[:2]]) for name in chance.sample(["a_b", "aB", "c"], 2)}
        forget = compile_for_forget(wanted)
        seen.add(answers := (forget.surely(value), compile_filter(wanted)(value), forget.maybe(value)))
        assert list(answers) == sorted(answers), (wanted, value)
    assert len(seen) == 4


def test_a_usual_dollar_field_may_be_nested():
    assert compile_filter({"schema": {"$ref": "x"}})({"schema": {"$ref": "x"}})
