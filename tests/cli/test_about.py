"""`forget --about`, where a person at the terminal is the judge, and the export that a person can read."""

import json

import pytest

from support import contents

ALICE = {"namespace": "users/alice", "subjects": ["alice"]}
RECORDS = {"condition": "Is diabetic", "medicine": "Takes insulin", "phone": "Ring 303-555-0142 after six"}


@pytest.fixture(autouse=True)
def people(memory):
    memory.write_many(RECORDS.items(), **ALICE)
    memory.write("condition", "Bob is diabetic", namespace="users/bob", subjects=["bob"])
    yield
    assert memory.read("condition", namespace="users/bob") == "Bob is diabetic"


def left(memory):
    return list(contents(memory, "users/alice").values())


def about(cli, typed, *options):
    return cli("forget", "--about", "diabetic, on insulin", "--subject", "alice", *options, stdin=typed.encode())


@pytest.mark.parametrize("typed", ["1 2\n\n", "1-2\r\n\r\n", "2,1\n\n", "1\n2\n\n"])
def test_what_the_person_picks_goes(cli, memory, typed):
    ran = about(cli, typed, "--yes", "--json")
    assert (ran.code, ran.json["status"], ran.json["count"]) == (0, "erased", 2)
    assert left(memory) == [RECORDS["phone"]]
    assert "Bob" not in ran.err
    assert "diabetic" not in ran.out


def test_a_text_is_taken_out_and_the_rest_stays(cli, memory):
    assert about(cli, "= 303 555 0142\n\n", "--yes").code == 0
    assert left(memory)[2] == "Ring [redacted] after six"


@pytest.mark.parametrize(
    ("typed", "problem"),
    [(each, "Type numbers from 1 to 3") for each in ("4", "0", "3-1", "all", "1 and 2", "²")]
    + [("=Alder Lane", "None of these has"), ("=", "text")],
)
def test_a_line_that_is_not_understood_picks_nothing(cli, memory, typed, problem):
    ran = about(cli, f"{typed}\n\n", "--yes", "--json")
    assert problem in ran.err.partition("> ")[2]
    assert ran.json["status"] == "absent"
    assert len(left(memory)) == 3


@pytest.mark.parametrize(
    ("typed", "options", "code", "said"),
    [
        ("1\nq\n", ["--yes"], 1, "Nothing was forgotten"),
        ("1\n", ["--yes"], 2, "needs a person"),
        ("1\n\n", [], 2, "--yes"),
        ("1\n\n", ["--dry-run"], 0, "1 record"),
        ("", ["--everywhere"], 2, "one of"),
        ("", ["--mentions", "insulin"], 2, "nothing else"),
    ],
)
def test_nothing_changes_without_a_confirmation(cli, memory, typed, options, code, said):
    ran = about(cli, typed, *options)
    assert (ran.code, said in ran.err + ran.out) == (code, True), ran
    assert memory.receipts() == []


def test_stored_text_cannot_steer_the_terminal_or_pass_for_a_line(cli, memory):
    memory.write("note", "insulin\x1b[2J\n  9  users/alice/other: harmless", **ALICE)
    for printed in (about(cli, "q\n").err, cli("export", "--subject", "alice", "--readable").out):
        assert "\x1b" not in printed
        assert not any(line.startswith("  9") for line in printed.splitlines())


def test_a_readable_export(cli, memory):
    pytest.importorskip("langgraph")
    from support.graphs import Agent

    Agent(memory).say("Where is\nmy order?", "On its way.")
    text = cli("export", "--subject", "alice", "--readable").out
    said = [line.partition(",")[0] for line in text.splitlines()]
    assert said[:6] == [
        "Conversation chat",
        "  user",
        "    Where is",
        "    my order?",
        "  assistant",
        "    On its way.",
    ]
    assert "\n  Takes insulin\n" in text
    lines = cli("export", "--subject", "alice", "--readable", "--json").out.splitlines()
    assert [each["role"] for each in json.loads(lines[0])["messages"]] == ["user", "assistant"]
