"""A person's texts in other people's records."""

import json

import pytest

from support.estate import chat, email, rows, secret, sql, sqlite_saver

PHONE = "+1 303 555 0142"
ANN = ["--subject", "u1041", "--id", "email=u1041@example.com", "--stores", "stores.toml", "--also", PHONE]


def ticket(estate, person, text):
    estate.add("tickets", [(person, 0, text)])


def mentioned(estate, **options):
    return [each for store in estate.forget("u1041", dry_run=True, **options).stores for each in store.mentions]


def test_a_mention_keeps_the_request_open_until_it_is_redacted_and_purged(made, cli):
    estate = made("tickets", "traces")
    ticket(estate, "u2000", "Call my neighbour on (303) 555-0142 tonight")
    assert "tickets:u2000@example.com" in cli("forget", *ANN, "--dry-run").out
    ran = cli("forget", *ANN, "--purge", "--yes", "--json")
    assert [each["status"] for each in ran.json["stores"]] == ["unverified", "erased", "absent"]
    assert "1 record of other people or of nobody in tickets" in ran.json["signals"][0]["reason"]
    assert "u2000" not in ran.out
    assert estate.counts("u2000")["tickets"] == 3

    sql(estate.data / "tickets.db", "UPDATE tickets SET body = 'Call' WHERE body LIKE 'Call%'")
    assert cli("sweep", "--stores", "stores.toml", "--json").json["cases"][0]["signals"][-1]["code"] == "weak-status"
    assert cli("sweep", "--stores", "stores.toml", "--purge", "--json").json["receipts"][0]["status"] == "erased"
    assert b"555-0142" not in estate.bytes_of()


def test_a_text_that_is_declared_another_persons_is_signed_as_that(made):
    estate = made("tickets")
    for person in ("u2000", "u10410"):
        ticket(estate, person, f"Our number at home is {PHONE}")
    his, hers = "tickets:u2000@example.com", "tickets:u10410@example.com"
    assert estate.forget("u1041", also=[PHONE], theirs=[his]).status == "unverified"
    assert mentioned(estate) == [hers]
    receipt = estate.forget("u1041", theirs=[hers])
    assert receipt.status == "erased"
    assert "2 records with one of the person's texts" in receipt.stores[0].declared[-1]
    assert estate.forget("u1041", also=[PHONE]).id == receipt.id


def test_a_backup_of_the_record_before_its_redaction_is_found_in_its_own_spelling(made, tmp_path):
    estate = made("traces", people=["u2000"])
    log = estate.traces / "day-9.jsonl"
    log.write_text(json.dumps({"user": "u2000", "input": "Call 303.555.0142 tonight"}))
    (tmp_path / "dumps").mkdir()
    (tmp_path / "dumps/day-9.jsonl").write_bytes(log.read_bytes())
    estate.write(traces={"backups": ["dumps"]})
    assert estate.forget("u1041", also=[PHONE]).status == "unverified"
    log.write_text(json.dumps({"user": "u2000", "input": "Call tonight"}))
    assert "the file day-9.jsonl" in estate.forget("u1041").signals[0].reason


@pytest.mark.parametrize(
    ("text", "is_mention"),
    [
        ("Referred by u1041.", True),
        ("Write to U1041@Example.com", True),
        (f"She wrote: {secret('u1041', 'threads')} Is that so?", True),
        (secret("u1041", "threads"), True),
        (secret("u1041", "tickets"), True),
        ("Referred by u10410, or by xu1041", False),
        ("Write to mary.u1041@example.com", True),  # Her id is a word of that address.
        ("America/Denver", False),
    ],
)
def test_what_counts_as_a_mention(made, text, is_mention):
    estate = made("tickets", "threads", people=["u1041"])
    ticket(estate, "u2000", text)
    assert mentioned(estate) == ["tickets:u2000@example.com"] * is_mention
    assert estate.forget("u1041").status == ("unverified" if is_mention else "erased")


def test_a_phone_number_of_her_own_row_needs_no_naming_unless_many_have_it(made):
    estate = made("tickets", people=[])
    for text in (PHONE, "help@example.org"):
        ticket(estate, "u1041", text)
    for person in ("u2000", "u3000"):
        ticket(estate, person, "help@example.org")
    ticket(estate, "u4000", f"In an emergency, call {PHONE}")
    assert mentioned(estate) == ["tickets:u4000@example.com"]


@pytest.mark.parametrize(("others", "form", "count"), [(30, "She wrote: {}", 30), (1, "{}", 1), (2, "{}", 0)])
def test_a_text_that_several_people_have_as_their_own_is_nobodys(made, others, form, count):
    estate = made("tickets", people=["u1041"])
    for number in range(others):
        ticket(estate, f"u20{number}", form.format(secret("u1041", "tickets")))
    assert len(mentioned(estate)) == count


@pytest.mark.parametrize(
    ("line", "is_mention"),
    [({"user_id": 1041}, True), ({"user": {"id": 1041}}, True), ({"user": 7, "tokens": 1041}, False)],
)
def test_a_short_id_counts_in_a_field_that_is_named_for_a_person(made, line, is_mention):
    estate = made("traces", people=["1041", "2000"])
    (estate.traces / "spans.jsonl").write_text(json.dumps(line))
    assert estate.forget("1041").status == ("unverified" if is_mention else "erased")


def test_a_short_id_counts_in_a_key_that_no_pattern_takes(made):
    estate = made("sessions", people=["user_1041", "order_2000"])
    assert [estate.forget(each).status for each in ("1041", "2000")] == ["unverified", "absent"]


def test_an_id_that_is_part_of_another_persons_is_theirs(made):
    estate = made("traces", people=["user-1", "user-1-b"])
    assert estate.forget("user-1").status == "erased"


def test_a_record_of_nobody_with_her_text_is_reported(made):
    estate = made("threads", "traces")
    with sqlite_saver(estate.data / "threads.db") as saver:
        chat(saver, "a-fork", None, secret("u1041", "threads"))
    (estate.traces / "spans.jsonl").write_text(json.dumps({"prompt": secret("u1041", "traces")}))
    assert mentioned(estate) == ["threads:a-fork", "traces:(no owner)/spans.jsonl"]
    assert [status for status, _ in rows(estate.forget("u1041")).values()] == ["unverified", "unverified", "absent"]


def test_a_message_that_a_later_step_removed_is_still_a_mention(made):
    from langchain_core.messages import RemoveMessage
    from langgraph.graph import START, MessagesState, StateGraph

    estate = made("threads", people=[])
    with sqlite_saver(estate.data / "threads.db") as saver:
        builder = StateGraph(MessagesState).add_node(
            "trim", lambda s: {"messages": [RemoveMessage(s["messages"][0].id)]}
        )
        graph = builder.add_edge(START, "trim").compile(checkpointer=saver)
        config = {"configurable": {"thread_id": "his", "user_id": "u2000"}}
        assert graph.invoke({"messages": [("user", f"Ann has {PHONE}")]}, config) == {"messages": []}
    assert mentioned(estate, also=[PHONE]) == ["threads:his"]


def test_a_key_that_no_pattern_covers_is_a_mention(made):
    estate = made("cache")
    estate.redis.client.set("profile:u1041", "1")
    assert mentioned(estate) == ["cache:profile/u1041"]
    assert estate.forget("u1041").status == "unverified"
    estate.write(cache={"keys": ["message_store:{id}:*", "profile:{id}"]})
    assert rows(estate.forget("u1041"))["cache"] == ("erased", 3)


def test_a_mention_in_the_home_is_redacted_by_a_forget_of_mentions(made, memory):
    estate = made("traces")
    memory.write("contact", f"His friend is at {email('u1041')}", namespace="users/u2000", subjects=["u2000"])
    assert mentioned(estate) == ["home:users/u2000/contact"]
    assert rows(estate.forget("u1041"))["home"] == ("unverified", 0)
    memory.forget_mentions(email("u1041"), everywhere=True)
    with estate.open() as stores:
        assert [receipt.status for receipt in stores.sweep().receipts] == ["erased"]


def test_a_standing_reason_does_not_cover_a_mention_but_a_waiver_can(made):
    estate = made("tickets")
    ticket(estate, "u2000", "Referred by u1041")
    estate.write(tickets={"backups": None, "waiver": "Nobody knows of its backups"})
    assert estate.forget("u1041", reference="DSR-7").status == "unverified"
    with estate.open() as stores:
        waived = stores.waive("DSR-7", reason="The referral is kept for a payout")
    assert (waived.status, estate.forget("u1041", reference="DSR-7").id) == ("waived", waived.id)
