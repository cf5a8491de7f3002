"""What 557aa81 stored opens whole, and still works. `fixtures/release-557aa81.zip` is never made again.

    home/                        the home, with its policy in `unghost.toml`
    backup.db                    from `unghost backup`, at the end of day 1
    receipts/NAME.json           see RECEIPTS
    public.pem                   both public keys; `public-before-rotation.pem` has the first
    store/{primary,replica}.db   the guarded store, see `replicated_store` and CUSTOMERS

Its clock began at START, and it was written with LangGraph 1.3.6. Whatever should live has a TTL of 100 years or none,
since the command line takes no clock.

Day 0
    The plain records of RECORDS. A record under `users/NAME` has that subject, and `chats/monday` has Alice.
    Both `tz` have a vector, Alice's has a TTL, and `library` was written with `embed`. `drafts/idea` was read once.
    `summaries/week` derives from `chats/monday`, `summaries/month` from `week`, and `summaries/topics` from
    `chats/call`, which had a TTL of an hour.
    Threads of `graphs.support_agent`: Alice's has two runs and waits in a subgraph, with a pending write beside it.
    Its `order` and its later `messages` are blobs. Bob's, Dave's and a visitor's, who is no subject, have one turn.
    `bob-diary`, of `graphs.diary`, had five runs and was pruned.
    The store's ITEMS, of which `trip` has a TTL.
    Sessions: Alice's SESSION, from which an item was popped; Bob's, with the same id in his namespace; `cleared`,
    which is Bob's and was cleared; and `visitor`, without subjects.
    The memory tool's FILES. Alice's `contact.md` got a new key in an edit.
Day 1
    Alice's `tz` is updated from "UTC". `shared/meeting`, which was Alice's, is updated and gains Bob.
    A sweep takes `chats/call`. `code` is written with a TTL of an hour, and never swept. Then the backup.
Day 2
    MARK is taken. Then come the forgets of RECEIPTS, in that order, with a rotation of the signing key after the
    first. Hold CASE-1 is on the subject Carol, and CASE-2, placed through the guard, on Gina.
    `users/bob/later` is written, and Bob's `tz` is updated from "Europe/Oslo".
"""

import asyncio
import io
import json
import shutil
import zipfile
from contextlib import closing

import pytest

import unghost
import unghost.report
from unghost.testing import FakeClock

from .replicated_store import ReplicatedStore
from support import ROOT
from support.sides import needs_folder

pytestmark = [needs_folder(side, "The archive holds a folder.") for side in ("data", "keys")]

START = 1_700_000_000
DAY = 86400
CENTURY = 100 * 365 * DAY
MARK = 10
PHONE = "303-555-0142"  # Alice's. It is in her record, thread, item, session and file. Bob's ends in 0199.

RECORDS = {
    "motd": {"text": "Grüße, 世界", "n": [1, 2.5, None, True]},
    "chats/monday": "Moved to Denver",
    "clients/memo": "[redacted] rang",
    "clients/rumour": "Ingrid Vales rang",
    "clients/Ingrid Vale/invoice": "Paid",
    "drafts/idea": "A shed",
    "library/hives": "A bee, and another bee",
    "library/sails": "A boat, and another boat",
    "logs/login": "From Lisbon",
    "shared/meeting": "Budget review on Monday",
    "summaries/month": "Much changed",
    "summaries/topics": "Bees",
    "summaries/week": "A move",
    "users/alice/contact": f"Call {PHONE} after six",
    "users/alice/tz": "America/Denver",
    "users/bob/card": {"name": "Bob"},
    "users/bob/contact": "Call 303-555-0199 before noon",
    "users/bob/later": "Written after the backup",
    "users/bob/tz": "Europe/Paris",
}
# The backup has the rows of all but the last.
UNREADABLE = [
    "assistant/drink",
    "logs/logout",
    "tenants/closed/plan",
    "users/carol/contract",
    "users/dave/address",
    "code",
    "chats/call",
]

# By file: status, reference and count.
RECEIPTS = {
    "erased": ("erased", "DSR-1", 8),  # The subject Dave, with a block and the token "token-1".
    "namespace": ("erased", "DSR-2", 1),  # `tenants/closed`, with a block.
    "redacted": ("erased", "DSR-3", 1),  # The field `iban` of Bob's card.
    "hidden": ("hidden", "DSR-4", 1),  # `logs/logout`.
    "absent": ("absent", "DSR-5", 0),
    "mentions": ("unverified", "DSR-6", 1),  # "Ingrid Vale" in `clients`. It names a namespace, and has a near miss.
    "held": ("held", "DSR-7", 1),  # The subject Carol.
    "mcp": ("erased", "mcp1a9a14434eaac7b711cb334b818a3d002", 1),  # `assistant/drink`, as the MCP server forgets.
    "guard-erased": ("erased", "DSR-8", 1),  # Ivan's key, with a purge.
    "guard-held": ("held", "DSR-9", 1),  # The subject Gina, with a purge that is still owed.
    "guard-unverified": ("unverified", "DSR-10", 1),  # Erin's key, with a purge but no word on backups.
    "guard-ghost": ("ghost", "DSR-11", 1),  # Frank's namespace, without a purge.
    "guard-quarantined": ("quarantined", "DSR-12", 1),  # Hugo's key, while the replica was down. It still has the row.
}

# Each was {"text": ...} under the key `about-NAME` in ("customers", NAME). Only Judy was never forgotten.
CUSTOMERS = {
    "erin": "Allergic to walnuts and pecans",
    "frank": "Drives a yellow tractor",
    "gina": "Disputes the March invoice",
    "hugo": "Sings in a harbour choir",
    "ivan": "Collects antique barometers",
    "judy": "Prefers the window seat",
}

ALICE_THREAD = "alice/chat 1"
FOUND = f"Order 7 belongs to {PHONE}."
MESSAGES = [
    (
        "human",
        [
            {"type": "text", "text": "Here is my parcel."},
            {"type": "image", "base64": "iVBORw0KGgo=", "mime_type": "image/png"},
        ],
    ),
    ("ai", "Noted."),
    ("human", f"I want a refund. My number is {PHONE}"),
    ("ai", ""),
    ("tool", FOUND),
    ("ai", f"Checking. {FOUND}"),  # The pending write.
]
BOB_MESSAGES = [("human", "My number is 303-555-0199"), ("ai", "Noted.")]
VISITOR_MESSAGES = [("human", "When do you open?"), ("ai", "Noted.")]

# In ("memories", NAME), with that subject.
ITEMS = {
    ("alice", "phone"): {"text": f"Her number is {PHONE}", "kind": "fact"},
    ("alice", "trip"): {"text": "Lisbon in May", "kind": "plan"},
    ("bob", "hobby"): {"text": "Keeps bees", "kind": "fact"},
}

SESSION = [
    {"role": "user", "content": f"Text me on {PHONE}"},
    {"type": "function_call", "call_id": "call-1", "name": "send_text", "arguments": f'{{"to": "{PHONE}"}}'},
    {"type": "function_call_output", "call_id": "call-1", "output": "Sent"},
    {
        "id": "msg-1",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [{"type": "output_text", "text": "Done.", "annotations": []}],
    },
]
BOB_SESSION = [{"role": "user", "content": "Text me on 303-555-0199"}]

FILES = {
    ("alice", "/memories/contact.md"): [f"Phone: {PHONE}", "City: Denver"],
    ("alice", "/memories/trips/lisbon.md"): ["In May"],
    ("bob", "/memories/contact.md"): ["Phone: 303-555-0199"],
}


def embed(texts):
    return [[1 + text.count("bee"), 1 + text.count("boat"), 1] for text in texts]


@pytest.fixture
def home(home):
    with zipfile.ZipFile(ROOT / "tests/fixtures/release-557aa81.zip") as archive:
        archive.extractall(home.parent)
    (home / "keys").chmod(0o700)
    return home


@pytest.fixture
def clock():
    return FakeClock(START + 3 * DAY)


def read(memory, path):
    *namespace, key = path.split("/")
    return memory.read(key, namespace=namespace)


def values(memory, paths):
    return {path: read(memory, path) for path in paths}


def stored_receipt(home, name):
    return (home.parent / "receipts" / f"{name}.json").read_text(encoding="utf-8")


def receipt_id(home, name):
    return json.loads(stored_receipt(home, name))["id"]


def statuses(receipts):
    return {receipt.reference: receipt.status for receipt in receipts}


def hold_id(memory, reference):
    return next(hold.id for hold in memory.holds() if hold.reference == reference)


def failed_checks(memory):
    return [finding.check for finding in memory.doctor() if not finding.ok]


# Records


def test_every_record_has_its_value(memory):
    assert values(memory, RECORDS) == RECORDS


def test_what_was_forgotten_or_has_expired_misses(memory):
    assert values(memory, UNREADABLE) == dict.fromkeys(UNREADABLE)


def test_a_record_keeps_its_version_times_and_subjects(memory):
    record = memory.get("tz", namespace="users/alice")
    assert record.ref.version == 2
    assert record.created_at == START
    assert record.updated_at == START + DAY
    assert record.expires_at == START + CENTURY
    assert record.subjects == ("alice",)


def test_a_subject_that_joined_later_reaches_the_record(memory):
    memory.forget_subject("bob")
    assert read(memory, "shared/meeting") is None


def test_records_are_found_by_keyword(memory):
    assert [record.key for record in memory.search("noon", namespace="users")] == ["contact"]


def test_records_are_found_by_their_vectors(memory):
    [best] = memory.search(vector=[1, 0, 0], namespace="users", limit=1)
    assert best.value == "America/Denver"


def test_the_embedder_is_known_again(home, clock):
    with unghost.open(home, clock=clock, embed=embed) as memory:
        assert memory.search("sailboats", namespace="library")[0].key == "sails"


def test_another_embedder_is_refused(home, clock):
    with (
        unghost.open(home, clock=clock, embed=lambda texts: [[1, -1, 0] for _ in texts]) as memory,
        pytest.raises(unghost.InvalidInput),
    ):
        memory.search("sailboats", namespace="library")


def test_a_sweep_takes_the_record_that_expired(memory):
    assert memory.sweep().expired == 1


def test_the_policy_is_in_force(memory, clock):
    memory.write("another", "A pond", namespace="drafts")
    assert memory.get("another", namespace="drafts").expires_at == clock() + CENTURY


def test_an_earlier_read_counts_towards_a_promotion(memory):
    memory.read("idea", namespace="drafts")
    [record] = memory.records("drafts")
    assert record.expires_at is None


# Earlier forgets


@pytest.mark.parametrize("names", [{"subjects": ["dave"]}, {"namespace": "tenants/closed"}], ids=str)
def test_a_block_still_refuses_writes(memory, names):
    with pytest.raises(unghost.WriteRefused):
        memory.write("key", "value", **names)


def test_a_block_can_be_lifted(memory):
    assert memory.unblock(subject="dave")
    assert memory.write("key", "value", subjects=["dave"]).version == 1


def test_a_mark_from_before_a_forget_is_stale(memory):
    with pytest.raises(unghost.WriteRefused):
        memory.write("drink", "Green tea", namespace="assistant", since=MARK)


def test_an_import_skips_what_was_forgotten(memory):
    line = b'{"key": "drink", "value": "Green tea", "namespace": "assistant"}'
    assert memory.import_file(io.BytesIO(line)).skipped == 1


def test_a_token_returns_its_receipt(memory, home):
    again = memory.forget_subject("dave", reference="DSR-1", idempotency_token="token-1", block=True)
    assert again.id == receipt_id(home, "erased")


def test_the_open_forget_of_mentions_closes_with_its_next_step(memory):
    memory.forget_namespace(("clients", "Ingrid Vale"))
    memory.sweep()
    assert memory.receipts("DSR-6")[-1].status == "erased"


# Lineage and holds


def test_forgetting_a_source_takes_all_that_was_derived(memory):
    assert memory.forget("monday", namespace="chats").count == 3
    assert [record.key for record in memory.records("summaries")] == ["topics"]


def test_forgetting_a_swept_source_takes_what_was_derived(memory):
    memory.forget("call", namespace="chats")
    assert [record.key for record in memory.records("summaries")] == ["month", "week"]


def test_the_holds_are_in_force(memory):
    assert [(hold.reference, hold.covers) for hold in memory.holds()] == [("CASE-1", "subject"), ("CASE-2", "subject")]


def test_a_hold_keeps_what_was_forgotten(memory):
    [line] = memory.export(subject="carol")
    assert line["value"] == "Signed on 4 May"
    assert line["held"]


def test_a_hold_covers_a_new_record(memory):
    memory.write("letter", "Sent on 9 May", subjects=["carol"])
    assert memory.forget("letter").status == "held"


def test_a_release_erases_what_waited(memory, home):
    [receipt] = memory.release(hold_id(memory, "CASE-1"))
    assert receipt.status == "erased"
    assert receipt.supersedes == receipt_id(home, "held")
    assert memory.export(subject="carol") == []


# Receipts


@pytest.mark.parametrize("name", RECEIPTS)
def test_a_receipt_verifies_without_the_home(home, name):
    status, reference, count = RECEIPTS[name]
    receipt = unghost.verify_receipt(stored_receipt(home, name), (home.parent / "public.pem").read_text())
    assert receipt.status == status
    assert receipt.reference == reference
    assert receipt.count == count


def test_a_receipt_verifies_with_the_key_of_its_day(home):
    key = (home.parent / "public-before-rotation.pem").read_text()
    assert unghost.verify_receipt(stored_receipt(home, "erased"), key).complete


def test_a_receipt_keeps_its_near_misses(memory, home):
    receipt = unghost.verify_receipt(stored_receipt(home, "mentions"), memory.public_key())
    assert receipt.near_misses == (memory.get("rumour", namespace="clients").ref,)


def test_an_altered_receipt_does_not_verify(memory, home):
    altered = json.loads(stored_receipt(home, "held")) | {"status": "erased"}
    with pytest.raises(unghost.InvalidReceipt):
        unghost.verify_receipt(json.dumps(altered), memory.public_key())


def test_the_command_verifies_every_receipt_against_the_home(cli):
    codes = {name: cli("verify", f"receipts/{name}.json", "--require", RECEIPTS[name][0]).code for name in RECEIPTS}
    assert codes == dict.fromkeys(RECEIPTS, 0)


def test_the_home_gives_each_receipt_again_as_it_was_signed(memory, home):
    given = {receipt.id: json.loads(receipt.to_json())["envelope"] for receipt in memory.receipts()}
    signed = {receipt_id(home, name): json.loads(stored_receipt(home, name))["envelope"] for name in RECEIPTS}
    assert {each: given.get(each) for each in signed} == signed


def test_a_new_receipt_verifies_with_the_key_that_was_handed_out(memory, home):
    receipt = memory.forget("motd").to_json()
    assert unghost.verify_receipt(receipt, (home.parent / "public.pem").read_text()).status == "erased"


def test_the_report_has_every_request(memory, tmp_path):
    reported = statuses(unghost.report.write(memory, tmp_path / "report.json").requests)
    expected = {reference: status for status, reference, _ in RECEIPTS.values()}
    assert {reference: reported.get(reference) for reference in expected} == expected


def test_the_mcp_server_knows_its_earlier_forget(home):
    pytest.importorskip("mcp")
    from .mcp_client import over_stdio

    asked = {"receipt_id": receipt_id(home, "mcp")}
    answer = over_stdio(lambda client: client.call_tool("memory_forget_status", asked), home, "--ns", "assistant")
    assert answer.structured_content["status"] == "erased"


# LangGraph


def saver(memory):
    pytest.importorskip("langgraph.graph")
    from unghost.integrations.langgraph import UnghostSaver

    return UnghostSaver(memory, subjects=lambda config: [config["configurable"]["user_id"]])


def agent(memory):
    checkpointer = saver(memory)
    from .graphs import support_agent

    return support_agent(checkpointer)


def thread(thread_id):
    """It names no user, so only the stored subjects can tie the thread to one."""
    return {"configurable": {"thread_id": thread_id}}


def said(state):
    return [(message.type, message.content) for message in state.get("messages", ())]


def conversation(memory, thread_id):
    return said(agent(memory).get_state(thread(thread_id)).values)


def resume(memory):
    graph = agent(memory)
    from langgraph.types import Command

    return graph.invoke(Command(resume="approved"), thread(ALICE_THREAD))


def checkpoints(memory, thread_id):
    """Return the text of a thread's checkpoints, with their pending writes and those of its subgraphs."""
    return [repr(each) for each in saver(memory).list(thread(thread_id))]


@pytest.mark.parametrize(
    ("thread_id", "expected"),
    [(ALICE_THREAD, MESSAGES), ("bob-1", BOB_MESSAGES), ("visitor-1", VISITOR_MESSAGES), ("dave-1", [])],
    ids=["alice", "bob", "visitor", "dave"],
)
def test_a_thread_has_its_messages(memory, thread_id, expected):
    assert conversation(memory, thread_id) == expected


def test_a_tool_call_and_its_result_are_a_pair(memory):
    call, result = agent(memory).get_state(thread(ALICE_THREAD)).values["messages"][3:5]
    assert call.tool_calls == [{"name": "find_order", "args": {"phone": PHONE}, "id": "call-1", "type": "tool_call"}]
    assert result.tool_call_id == "call-1"


def test_a_large_value_is_whole(memory):
    assert agent(memory).get_state(thread(ALICE_THREAD)).values["order"] == f"{FOUND}\n" * 35


def test_a_thread_has_its_history(memory):
    history = list(agent(memory).get_state_history(thread(ALICE_THREAD)))[::-1]
    assert [said(each.values) for each in history] == [MESSAGES[:count] for count in (0, 1, 2, 2, 3, 4, 5)]
    assert [each.metadata["run_id"] for each in history] == ["run-1"] * 3 + ["run-2"] * 4
    assert [each.parent_config for each in history[1:]] == [each.config for each in history[:-1]]


def test_the_subgraph_waits_with_its_interrupt(memory):
    tasks = {task.name: task for task in agent(memory).get_state(thread(ALICE_THREAD), subgraphs=True).tasks}
    assert [each.value for each in tasks["review"].interrupts] == [{"question": "Refund this?", "about": FOUND}]
    assert tasks["review"].state.next == ("approve",)
    assert said(tasks["review"].state.values) == MESSAGES[:5]


def test_the_graph_resumes(memory):
    resume(memory)
    assert conversation(memory, ALICE_THREAD) == [*MESSAGES, ("ai", "The refund is approved.")]


def test_a_resumed_thread_still_goes_with_its_subject(memory):
    resume(memory)
    memory.forget_subject("alice")
    assert checkpoints(memory, ALICE_THREAD) == []


def test_a_finished_thread_takes_another_turn(memory):
    agent(memory).invoke({"messages": [("user", "Thanks")]}, thread("bob-1"))
    assert conversation(memory, "bob-1") == [*BOB_MESSAGES, ("human", "Thanks"), ("ai", "Noted.")]


def test_a_thread_forks_from_an_old_checkpoint(memory):
    graph = agent(memory)
    first_answer = next(each for each in graph.get_state_history(thread(ALICE_THREAD)) if each.metadata["step"] == 1)
    forked = graph.invoke({"messages": [("user", "Never mind")]}, first_answer.config)
    assert said(forked) == [*MESSAGES[:2], ("human", "Never mind"), ("ai", "Noted.")]


def test_a_thread_can_be_pruned(memory):
    saver(memory).prune(["bob-1"])
    assert len(checkpoints(memory, "bob-1")) == 1
    assert conversation(memory, "bob-1") == BOB_MESSAGES


def test_a_thread_can_be_deleted(memory):
    saver(memory).delete_thread("visitor-1")
    assert checkpoints(memory, "visitor-1") == []


def test_a_mention_goes_from_a_thread_and_the_thread_goes_on(memory, home):
    before = checkpoints(memory, ALICE_THREAD)
    assert memory.forget_mentions(PHONE, subject="alice").status == "erased"
    after = [each.replace("{'edited_calls': True}", "{}") for each in checkpoints(memory, ALICE_THREAD)]
    assert after == [each.replace(PHONE, "[redacted]") for each in before]
    assert said(resume(memory))[-1] == ("ai", "The refund is approved.")
    assert PHONE not in all_that_is_left(home)


def test_a_fact_goes_from_a_thread_and_the_thread_goes_on(memory, home):
    def judge(description, batch):
        return [each for each in batch if PHONE in each.text]

    assert memory.forget_about("her phone number", subject="alice", judge=judge).status == "erased"
    messages = resume(memory)["messages"]
    assert [each.content for each in messages[:3]] == [MESSAGES[0][1], "Noted.", "[redacted]"]
    assert messages[3].tool_calls[0]["id"] == messages[4].tool_call_id
    assert PHONE not in all_that_is_left(home)


def all_that_is_left(home):
    from support.graphs import left_in

    return left_in(home)


def test_a_thread_is_exported_in_order(memory):
    def exported(subject, name):
        [found] = (each for each in memory.export(subject=subject, readable=True) if each.get("conversation") == name)
        return [(each["role"], each["text"]) for each in found["messages"]]

    assert [role for role, _ in exported("alice", ALICE_THREAD)] == ["user", "assistant"] * 2 + ["tool", "assistant"]
    agent(memory).invoke({"messages": [("user", "Thanks")]}, thread("bob-1"))
    assert [text for _, text in exported("bob", "bob-1")] == [BOB_MESSAGES[0][1], "Noted.", "Thanks", "Noted."]


def test_a_pruned_delta_channel_is_rebuilt_and_goes_on(memory):
    checkpointer = saver(memory)
    from .graphs import diary

    state = diary(checkpointer).invoke({"entries": ["day 6"]}, thread("bob-diary"))
    assert state["entries"] == [f"day {number}" for number in range(1, 7)]


def store(memory):
    pytest.importorskip("langgraph.graph")
    from unghost.integrations.langgraph import UnghostStore

    return UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])


def items(memory):
    return {(item.namespace[1], item.key): item.value for item in store(memory).search(("memories",))}


def test_the_store_has_its_items(memory):
    assert items(memory) == ITEMS


def test_an_item_expires_with_its_ttl(memory, clock):
    clock.now = START + CENTURY + DAY
    assert store(memory).get(("memories", "alice"), "trip") is None


def test_a_read_restarts_an_item_s_ttl(memory, clock):
    clock.now = START + CENTURY / 2
    store(memory).get(("memories", "alice"), "trip")
    clock.now = START + CENTURY + DAY
    assert store(memory).get(("memories", "alice"), "trip") is not None


# OpenAI's sessions and Anthropic's memory tool


def session(memory, session_id="chat-1", namespace="users/alice"):
    """It adds no subjects, so only the stored ones can tie the session to a person."""
    pytest.importorskip("agents")
    from unghost.integrations.openai import UnghostSession

    return UnghostSession(session_id, memory, namespace=namespace, subjects=[])


def history(memory, *arguments, **options):
    return asyncio.run(session(memory, *arguments, **options).get_items())


def test_a_session_has_its_items(memory):
    assert history(memory) == SESSION


def test_a_session_without_subjects_has_its_items(memory):
    assert history(memory, "visitor", ()) == [{"role": "user", "content": "When do you open?"}]


def test_a_session_takes_another_item(memory):
    thanks = {"role": "user", "content": "Thanks"}
    asyncio.run(session(memory).add_items([thanks]))
    assert history(memory) == [*SESSION, thanks]


def test_a_session_gives_up_its_last_item(memory):
    assert asyncio.run(session(memory).pop_item()) == SESSION[-1]
    assert history(memory) == SESSION[:-1]


def test_a_cleared_session_has_kept_its_subjects(memory):
    hello = {"role": "user", "content": "Hello again"}
    asyncio.run(session(memory, "cleared", ()).add_items([hello]))
    assert history(memory, "cleared", ()) == [hello]
    memory.forget_subject("bob")
    assert history(memory, "cleared", ()) == []


def tool(memory, person):
    pytest.importorskip("anthropic")
    from unghost.integrations.anthropic import UnghostMemoryTool

    return UnghostMemoryTool(memory, namespace=("users", person), subjects=[person])


def view(memory, person, path):
    return tool(memory, person).call({"command": "view", "path": path})


def lines(memory, person, path):
    """Return a file's lines, without the heading and the line numbers of its view."""
    numbered = view(memory, person, path).splitlines()[1:]
    return [text for line in numbered if (text := line.partition("\t")[2])]


def test_every_file_has_its_text(memory):
    assert {name: lines(memory, *name) for name in FILES} == FILES


def test_a_folder_lists_its_files(memory):
    assert "/memories/trips/lisbon.md" in view(memory, "alice", "/memories")


def test_a_file_can_be_edited(memory):
    edit = {"command": "str_replace", "path": "/memories/contact.md", "old_str": "Denver", "new_str": "Lisbon"}
    tool(memory, "alice").call(edit)
    assert lines(memory, "alice", "/memories/contact.md") == [f"Phone: {PHONE}", "City: Lisbon"]


# New forgets, across the integrations


def what_is_kept_of(memory, person):
    """Return the text of all that each way in shows of Alice or of Bob."""
    namespace = ("users", person)
    folder = view(memory, person, "/memories")
    return {
        "record": repr(memory.read("contact", namespace=namespace)),
        "thread": repr(checkpoints(memory, ALICE_THREAD if person == "alice" else "bob-1")),
        "store": repr({key: value for (owner, key), value in sorted(items(memory).items()) if owner == person}),
        "session": repr(history(memory, namespace=namespace)),
        "file": view(memory, person, "/memories/contact.md") if "contact.md" in folder else "",
    }


def places_with(text, kept):
    return [place for place, shown in kept.items() if text in shown]


def test_each_way_in_shows_the_number_before_a_forget(memory):
    """Without this, the tests below could pass by looking in the wrong place."""
    assert places_with(PHONE, what_is_kept_of(memory, "alice")) == ["record", "thread", "store", "session", "file"]
    assert places_with("303-555-0199", what_is_kept_of(memory, "bob")) == ["record", "thread", "session", "file"]


# Whether a thread then goes whole or is redacted is the release's choice.
FORGETS = {
    "subject": lambda memory: memory.forget_subject("alice"),
    "mentions in a subject": lambda memory: memory.forget_mentions(PHONE, subject="alice"),
    "mentions everywhere": lambda memory: memory.forget_mentions(PHONE, everywhere=True),
}


@pytest.mark.parametrize("forget", FORGETS)
def test_a_forget_reaches_record_thread_store_session_and_file(memory, forget):
    assert FORGETS[forget](memory).status == "erased"
    assert places_with(PHONE, what_is_kept_of(memory, "alice")) == []


@pytest.mark.parametrize("forget", FORGETS)
def test_a_bystander_survives_it(memory, forget):
    before = what_is_kept_of(memory, "bob")
    FORGETS[forget](memory)
    assert what_is_kept_of(memory, "bob") == before
    assert conversation(memory, "visitor-1") == VISITOR_MESSAGES


def test_a_forget_of_mentions_leaves_the_rest_of_a_session_and_a_file(memory):
    memory.forget_mentions(PHONE, subject="alice")
    assert history(memory)[2:] == SESSION[2:]
    assert lines(memory, "alice", "/memories/contact.md") == ["Phone: [redacted]", "City: Denver"]


@pytest.mark.parametrize("forget", FORGETS)
def test_a_forget_reaches_the_data_as_the_release_left_it(home, clock, tmp_path, forget):
    """A migration that seals something anew must not leave its old key alive."""
    shutil.copytree(home / "data", tmp_path / "untouched")
    with unghost.open(home, clock=clock) as memory:
        what_is_kept_of(memory, "alice")
        bobs = what_is_kept_of(memory, "bob")
        FORGETS[forget](memory)
    shutil.rmtree(home / "data")
    shutil.copytree(tmp_path / "untouched", home / "data")
    with unghost.open(home, clock=clock) as memory:
        assert places_with(PHONE, what_is_kept_of(memory, "alice")) == []
        assert history(memory, namespace="users/bob") == BOB_SESSION
        assert what_is_kept_of(memory, "bob")["thread"] == bobs["thread"]
        assert "303-555-0199" in repr(conversation(memory, "bob-1"))


# The guard


@pytest.fixture
def customers(home):
    pytest.importorskip("langgraph.store.sqlite")
    with closing(ReplicatedStore(home.parent / "store")) as opened:
        yield opened


@pytest.fixture
def guard(customers, home, clock):
    with unghost.Guard(customers, home=home, backups=[], clock=clock) as opened:
        yield opened


def name_of(customer):
    return {"key": f"about-{customer}", "namespace": ("customers", customer)}


def customers_in_files(home):
    stored = b"".join(file.read_bytes() for file in (home.parent / "store").iterdir())
    return [customer for customer, text in CUSTOMERS.items() if text.encode() in stored]


def test_the_cases_are_open(memory):
    incomplete = {"unverified", "held", "ghost", "quarantined"}
    expected = {reference: status for status, reference, _ in RECEIPTS.values() if status in incomplete}
    assert statuses(memory.cases()) == expected


def test_a_case_keeps_its_owner_and_deadline(memory):
    case = memory.cases()[0]
    assert case.owner == "privacy-team"
    assert case.deadline == START + 32 * DAY


@pytest.mark.parametrize("customer", ["hugo", "gina"])
def test_a_quarantined_or_held_key_takes_no_write(guard, customer):
    with pytest.raises(unghost.Quarantined):
        guard.write(value={"text": "Something new"}, **name_of(customer))


def test_a_held_record_is_stored_but_misses(guard, customers):
    assert customers.read(**name_of("gina")) == {"text": CUSTOMERS["gina"]}
    assert guard.read(**name_of("gina")) is None


def test_a_replica_that_is_no_longer_listed_is_awaited(guard, customers):
    customers.replicas = list
    guard.sweep()
    assert statuses(guard.cases())["DSR-12"] == "quarantined"


def test_a_replica_that_has_not_caught_up_is_found_out(guard, customers):
    customers.replica_is_up = True
    customers.forget_many = customers.primary.forget_many
    guard.sweep()
    assert statuses(guard.cases())["DSR-12"] == "ghost"


def test_a_witness_still_finds_residue(guard, customers):
    customers.start_replica()
    guard.sweep()
    assert statuses(guard.cases())["DSR-11"] == "ghost"


def test_a_purge_ends_the_unverified_the_ghost_and_the_quarantined_case(guard, customers, home):
    assert customers_in_files(home) == ["frank", "gina", "hugo", "judy"]
    customers.start_replica()
    guard.purge()
    newest = statuses(guard.receipts())
    assert newest["DSR-10"] == "erased"
    assert newest["DSR-11"] == "erased"
    assert newest["DSR-12"] == "erased"
    assert customers_in_files(home) == ["gina", "judy"]


def test_a_key_can_be_written_once_its_quarantine_ends(guard, customers):
    customers.start_replica()
    guard.sweep()
    guard.write(value={"text": "Something new"}, **name_of("hugo"))
    assert guard.read(**name_of("hugo")) == {"text": "Something new"}


def test_a_release_forgets_and_runs_the_purge_that_was_owed(guard, customers, home):
    customers.start_replica()
    assert statuses(guard.release(hold_id(guard, "CASE-2")))["DSR-9"] == "erased"
    assert customers_in_files(home) == ["judy"]
    assert guard.read(**name_of("judy")) == {"text": CUSTOMERS["judy"]}


# The doctor


def test_the_doctor_minds_only_the_open_cases(memory):
    assert failed_checks(memory) == ["cases"]


def test_the_doctor_is_content_once_every_case_has_ended(memory, guard, customers):
    customers.start_replica()
    for hold in guard.holds():
        guard.release(hold.id)
    guard.purge()
    memory.forget_namespace(("clients", "Ingrid Vale"))
    memory.sweep()
    assert memory.cases() == []
    assert failed_checks(memory) == []


# The backup

IN_BACKUP = RECORDS | {"users/bob/later": None, "users/bob/tz": "Europe/Oslo"}
REDACTED_SINCE = ["clients/memo", "users/bob/card"]


@pytest.fixture(params=["over the data", "after its loss"])
def loss(request):
    return request.param == "after its loss"


def restore(cli, home, loss):
    if loss:
        shutil.rmtree(home / "data")
    ran = cli("restore", "backup.db", "--yes", "--finish")
    # With the data goes what remained of REDACTED_SINCE, which a release may report as an incomplete restore.
    assert ran.code in ((0, 1) if loss else (0,)), ran


@pytest.fixture
def restored(cli, home, clock, loss):
    restore(cli, home, loss)
    with unghost.open(home, clock=clock) as opened:
        yield opened


def test_a_restore_sets_the_records_back(restored, loss):
    expected = IN_BACKUP | dict.fromkeys(REDACTED_SINCE if loss else ())
    assert values(restored, RECORDS) == expected


def test_what_was_forgotten_stays_forgotten(restored):
    assert values(restored, UNREADABLE) == dict.fromkeys(UNREADABLE)
    assert conversation(restored, "dave-1") == []


def test_a_block_outlives_a_restore(restored):
    with pytest.raises(unghost.WriteRefused):
        restored.write("key", "value", subjects=["dave"])


def test_a_hold_outlives_a_restore(restored):
    assert [line["value"] for line in restored.export(subject="carol")] == ["Signed on 4 May"]
    for hold in restored.holds():
        restored.release(hold.id)
    assert restored.export(subject="carol") == []


def test_the_integrations_go_on_after_a_restore(cli, home, clock, loss):
    """The home is used first, since a migration must not take the keys that the old backup needs."""
    with unghost.open(home, clock=clock) as memory:
        what_is_kept_of(memory, "alice")
    restore(cli, home, loss)
    with unghost.open(home, clock=clock) as memory:
        assert said(resume(memory)) == [*MESSAGES, ("ai", "The refund is approved.")]
        assert items(memory) == ITEMS
        assert history(memory) == SESSION
        assert {name: lines(memory, *name) for name in FILES} == FILES


def test_the_doctor_finds_no_damage_after_a_restore(restored):
    assert failed_checks(restored) == ["cases"]


@pytest.mark.parametrize("forget", FORGETS)
def test_a_new_forget_reaches_the_old_backup(cli, home, clock, loss, forget):
    with unghost.open(home, clock=clock) as memory:
        FORGETS[forget](memory)
    restore(cli, home, loss)
    with unghost.open(home, clock=clock) as memory:
        assert places_with(PHONE, what_is_kept_of(memory, "alice")) == []
        assert history(memory, namespace="users/bob") == BOB_SESSION
