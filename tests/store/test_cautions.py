"""A status speaks of the records that matched. These forgets reach less, or more, than was meant, and must say so."""

import json

import pytest

import unghost
from unghost import admin
from unghost.extension import Extension, draft

from support import cautions, contents, copy_of, damage_slot, problems, put_back


@pytest.fixture
def people(memory):
    for name in ("alice", "bob"):
        memory.write("phone", f"{name} is on 555 0142 998", namespace=f"users/{name}", subjects=[name])
    return memory


@pytest.mark.parametrize(
    "forget",
    [
        lambda memory: memory.forget("phone", namespace="users/alice"),
        lambda memory: memory.forget("no such key", namespace="users/alice"),
        lambda memory: memory.forget_subject("alice"),
        lambda memory: memory.forget_subject("nobody"),
        lambda memory: memory.forget_namespace("users/alice"),
        lambda memory: memory.forget_namespace("users"),
        lambda memory: memory.forget_mentions("555 0142 998", subject="alice"),
        lambda memory: memory.forget_mentions("555 0142 998", everywhere=True),
    ],
)
def test_an_ordinary_forget_has_none(people, forget):
    receipt = forget(people)
    assert receipt.cautions == ()
    assert "cautions" not in json.loads(receipt.to_json())
    assert receipt.summary.count(".") == 1


def test_a_caution_is_signed_follows_the_status_and_opens_no_case(people):
    people.write("lunch", "Both had soup", subjects=["alice", "bob"])
    receipt = people.forget_subject("alice")
    [caution] = receipt.cautions
    assert (receipt.status, caution.code, caution.count) == ("erased", "shared", 1)
    assert receipt.summary == f"The data is erased: its destruction is attested on every known copy. {caution.reason}"
    assert people.cases() == []
    assert unghost.verify_receipt(receipt.to_json(), people.public_key()).cautions == (caution,)
    assert people.receipts()[-1].cautions == (caution,)
    assert "alice" not in receipt.to_json()
    assert "bob" not in receipt.to_json()


@pytest.mark.parametrize("change", [lambda shown: shown.pop("cautions"), lambda shown: shown.update(cautions=[])])
def test_a_receipt_without_its_caution_is_invalid(memory, change):
    shown = json.loads(memory.forget_subject("alice").to_json())
    change(shown)
    with pytest.raises(unghost.InvalidReceipt, match="cautions"):
        unghost.verify_receipt(json.dumps(shown), memory.public_key())


def test_a_later_receipt_and_a_repeated_token_keep_the_cautions(people):
    people.write("lunch", "Both had soup", subjects=["alice", "bob"])
    hold = people.hold(subject="bob")
    held = people.forget_subject("alice", idempotency_token="once")
    assert (held.status, cautions(held)) == ("held", {"shared": 1})
    assert people.sweep().receipts == ()
    [erased] = people.release(hold)
    assert (erased.status, erased.cautions) == ("erased", held.cautions)
    assert people.forget_subject("alice", idempotency_token="once", dry_run=True).cautions == held.cautions


# shared


def test_a_record_of_two_people_shows_in_the_dry_run(people):
    lunch = people.write("lunch", "Both had soup", namespace="users/alice", subjects=["alice", "bob"])
    people.write("summary", "Bob likes soup", subjects=["carol"], derived_from=[lunch])
    assert cautions(people.forget_subject("alice", dry_run=True)) == {"shared": 2}
    assert "shared" in cautions(people.forget_namespace("users/alice", dry_run=True))
    assert cautions(people.forget_subject("alice")) == {"shared": 2}
    assert list(contents(people)) == ["users/bob/phone"]


def test_a_mention_that_takes_several_peoples_records_whole(people):
    assert cautions(people.forget_mentions("555 0142 998", everywhere=True, redact=False)) == {"shared": 2}


def test_a_search_of_everybodys_records_that_takes_one_persons_whole(people):
    people.write("Zelda Nobody", "A friend of his", subjects=["bob"])
    assert cautions(people.forget_mentions("Zelda Nobody", everywhere=True, dry_run=True)) == {"shared": 1}
    assert cautions(people.forget_mentions("Zelda Nobody", subject="bob")) == {}


# similar-name


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("alice", "Alice"),
        ("Alice", "alice"),
        ("alice", " alice "),
        ("alice ", "alice"),
        ("José", "jose"),
        ("jose", "JOSÉ"),
        ("McDonald", "Mcdonald"),
        ("Søren Holm", "sorenholm"),
        ("ali\u200bce", "alice"),
        ("Carol@X.example", "carol@x.example"),
    ],
)
def test_another_spelling_of_a_subject_stays_and_is_pointed_out(memory, stored, asked):
    memory.write("tz", "UTC", subjects=[stored])
    receipt = memory.forget_subject(asked)
    assert (receipt.status, cautions(receipt)) == ("absent", {"similar-name": 1})
    assert memory.read("tz") == "UTC"
    assert cautions(memory.forget_subject(stored)) == {}
    assert cautions(memory.forget_subject(asked)) == {}
    assert problems(memory) == []


def test_only_the_exact_name_goes(memory):
    for name in ("carol@x", "Carol@x", "cAROL@x", "carol@y", "carl@x"):
        memory.write(name, 1, subjects=[name])
    memory.forget("cAROL@x")
    receipt = memory.forget_subject("carol@x")
    assert (receipt.status, receipt.count, cautions(receipt)) == ("erased", 1, {"similar-name": 1})
    assert sorted(contents(memory)) == ["Carol@x", "carl@x", "carol@y"]


@pytest.mark.parametrize("asked", ["users/Alice", "Users/alice", "users/alice "])
def test_another_spelling_of_a_namespace(people, asked):
    assert cautions(people.forget_namespace(asked)) == {"similar-name": 1}
    assert cautions(people.forget_mentions("555 0142 998", namespace=asked)) == {"similar-name": 1}


def test_a_spelling_is_still_known_after_a_restore(memory, home, tmp_path):
    memory.write("tz", "UTC", subjects=["McDonald"])
    copy = copy_of(home / "data")
    memory.write("later", 1, subjects=["DeWitt"])
    memory.forget("later")
    put_back(copy, home / "data")
    memory.finish_restore()
    assert cautions(memory.forget_subject("mcdonald")) == {"similar-name": 1}
    assert problems(memory) == []


# empty-home


@pytest.mark.parametrize(
    "forget",
    [
        lambda memory: memory.forget("tz"),
        lambda memory: memory.forget_subject("alice"),
        lambda memory: memory.forget_namespace("users/alice"),
        lambda memory: memory.forget_mentions("Alice Smith", everywhere=True),
        lambda memory: memory.redact("profile", "phone"),
    ],
)
def test_a_home_that_never_held_a_record(memory, forget):
    memory.hold(subject="carol")  # That stores a record of unghost's own.
    for _ in range(2):
        receipt = forget(memory)
        assert (receipt.status, cautions(receipt)) == ("absent", {"empty-home": 1})


def test_a_home_that_was_emptied_is_the_right_one(memory, clock):
    memory.write("tz", "UTC", ttl="1h")
    clock.advance(7200)
    memory.sweep()
    assert memory.forget("tz").cautions == ()


# outside-scope


def test_a_record_that_bears_the_namespaces_name(people):
    people.write("alice", {"plan": "gold"}, namespace="users")
    assert cautions(people.forget_namespace("users/alice")) == {"outside-scope": 1}
    assert people.read("alice", namespace="users") == {"plan": "gold"}


@pytest.mark.parametrize(("stored", "asked"), [("Carol@X.com", "carol@x.com"), ("José", "Jose")])
def test_an_unusual_spelling_of_a_label(memory, stored, asked):
    memory.write("tz", "UTC", namespace=f"users/{stored}/notes")
    assert cautions(memory.forget_namespace(f"users/{asked}/notes")) == {"similar-name": 1}
    assert cautions(memory.forget_namespace(f"staff/{asked}")) == {}


# still-open


def test_a_name_that_an_open_case_took_is_not_simply_absent(memory):
    source = memory.write("turn", "I live in Denver", namespace="chats/monday")
    memory.write("summary", "Lives in Denver", namespace="summaries", derived_from=[source])
    hold = memory.hold(namespace="summaries")
    assert memory.forget_namespace("chats").status == "held"
    assert cautions(memory.forget("turn", namespace="chats/monday")) == {"still-open": 1}
    assert cautions(memory.forget_namespace("chats/monday")) == {"still-open": 1}
    assert cautions(memory.forget("turn", namespace="calls")) == {}
    memory.release(hold)
    assert cautions(memory.forget("turn", namespace="chats/monday")) == {}


# unattributed


def test_records_of_an_integration_without_subjects_count_while_they_exist(people):
    home = Extension(people)
    with pytest.warns(UserWarning, match="Name them"):
        home.without_subjects("Name them.")
    home.put(
        [draft("a", 1, "notes/x"), draft("b", 1, "notes/y"), draft("c", 1), draft("d", 1, "notes/x", subjects="d")]
    )
    people.write("motd", "nobody's, and not an integration's", namespace="notes")
    assert cautions(people.forget_subject("alice")) == {"unattributed": 3}
    assert cautions(people.forget_mentions("555 0142 998", subject="bob")) == {"unattributed": 3}
    assert cautions(people.forget_namespace("notes/x")) == {}
    people.write("b", 2, namespace="notes/y", subjects=["bob"])
    people.forget("c")
    assert cautions(people.forget_subject("alice")) == {}
    assert problems(people) == []


# near-misses and backups-outdated


def test_a_near_miss_is_in_the_summary(memory):
    memory.write("a", "Call Alice Smith", subjects=["alice"])
    memory.write("b", "Call Alice Smyth", subjects=["alice"])
    memory.write("c", "Call AliceSmithers", subjects=["alice"])
    plan = memory.forget_mentions("Alice Smith", subject="alice", dry_run=True)
    receipt = memory.forget_mentions("Alice Smith", subject="alice")
    assert receipt.near_misses
    assert cautions(receipt) == cautions(plan) == {"near-misses": len(receipt.near_misses)}
    assert "close to the text remains" in receipt.summary


def test_overwritten_text_is_not_nothing_to_forget(memory):
    memory.write("address", "12 Alder Lane", subjects=["alice"])
    memory.write("address", "7 Birch Road")
    receipt = memory.forget_mentions("12 Alder Lane", subject="alice")
    assert "earlier versions of 1 record" in receipt.summary
    assert "nothing to forget" not in receipt.summary
    assert cautions(receipt) == {"backups-outdated": 1}
    assert memory.read("address") == "7 Birch Road"


def test_a_redaction_outdates_a_backup_that_the_home_knows_of(people, home, tmp_path):
    admin.backup(home, tmp_path / "backup.db")
    assert cautions(people.forget_mentions("555 0142 998", subject="alice")) == {"backups-outdated": 1}
    assert cautions(people.forget_mentions("Zelda Nobody", everywhere=True)) == {}


def test_damage_to_what_lies_around_stops_no_forget(memory, home, clock):
    for name in ("Alice", "alice"):
        memory.write("tz", "UTC", namespace=f"users/{name}", subjects=[name])
    memory.write("turn", "Hello", namespace="langgraph/chat", subjects=["alice"])
    memory.close()
    for number in (1, 2):  # The keys of `users/Alice` and of Alice.
        damage_slot(home, number)
    with unghost.open(home, clock=clock) as damaged:
        assert cautions(damaged.forget_namespace("users/alice")) == {"outside-scope": 1, "similar-name": 1}
        assert cautions(damaged.forget_subject("alice")) == {"similar-name": 1}


# Wherever a status shows


def test_the_command_shows_them_before_during_and_after(cli):
    cli("write", "lunch", "soup", "--subject", "alice", "--subject", "bob")
    cli("write", "tz", "UTC", "--subject", "alice")
    dry = cli("forget", "--subject", "alice", "--dry-run")
    assert "caution shared: This includes 1 record that also named somebody else." in dry.out
    assert cli("forget", "--subject", "alice", "--dry-run", "--json").json["cautions"][0]["code"] == "shared"
    assert "also named somebody else" in cli("forget", "--subject", "alice").err
    ran = cli("forget", "--subject", "alice", "--yes")
    assert ran.code == 0
    assert "also named somebody else" in ran.out
    assert "caution shared" in ran.out
    assert cli("forget", "--subject", "Bob", "--json").json["status"] == "absent"


def test_a_name_in_a_script_without_spaces_does_not_reach_a_receipt_by_its_reference(memory):
    with pytest.raises(unghost.InvalidInput, match="contains a name"):
        memory.forget_subject("김민수", reference="김민수님 요청")
