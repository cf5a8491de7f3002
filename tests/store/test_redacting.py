"""A redacted field is gone from every copy, with the vector and the index terms that came from it."""

import pytest

import unghost
from unghost.extension import Extension
from unghost.store import read
from unghost.store.drafts import NEVER_EMBEDDED, draft

from support import DAY, contents, copy_of, everything_in, problems
from support.reader import payloads, recoverable

CARD = {"name": "Odile", "phone": "5550142", "home": {"street": "Quayside", "city": "Lyon"}}


def test_fields_go_from_every_copy_and_the_rest_stays(memory, home):
    memory.write("card", CARD, namespace="a", subjects=["s1"], ttl="30d")
    memory.write("card", {"phone": "another's"}, namespace="a/b")
    before, copy = memory.get("card", namespace="a"), copy_of(home / "data")

    receipt = memory.redact("card", ["phone", "home.street"], namespace="a", reference="T-1")

    assert (receipt.status, receipt.count, receipt.reference) == ("erased", 1, "T-1")
    after = memory.get("card", namespace="a")
    assert after.value == {"name": "Odile", "home": {"city": "Lyon"}}
    assert (after.subjects, after.created_at, after.expires_at) == (("s1",), before.created_at, before.expires_at)
    assert recoverable(copy, home / "keys") == [{"phone": "another's"}]
    assert memory.redact("card", ["phone"], namespace="a").status == "absent"
    assert memory.forget_subject("s1").count == 1
    assert problems(memory) == []


@pytest.mark.parametrize("by_mention", [False, True])
def test_the_vector_and_the_index_terms_go_too(home, by_mention):
    def embed(texts):
        return [[1.0, 0.0] if "quayside" in text.lower() else [0.0, 1.0] for text in texts]

    with unghost.open(home, embed=embed) as memory, unghost.open(home) as other:
        memory.write("card", CARD)
        assert [each.key for each in other.search("Quayside")] == ["card"]
        assert memory.search(vector=[1, 0])[0].score == pytest.approx(1)
        [old], copy = [each["vector"] for each in payloads(home / "data", home / "keys")], copy_of(home / "data")

        memory.forget_mentions("Quayside", everywhere=True) if by_mention else memory.redact("card", "home.street")

        assert (other.search("Quayside"), [each.key for each in other.search("Lyon")]) == ([], ["card"])
        assert memory.search(vector=[1, 0])[0].score == pytest.approx(0)
        assert old not in [
            each.get("vector") for data in (home / "data", copy) for each in payloads(data, home / "keys")
        ]


def test_a_field_that_only_an_earlier_version_had_goes_too(memory, home):
    memory.write("card", CARD)
    copy = copy_of(home / "data")
    memory.write("card", {"name": "Odile"})
    assert recoverable(copy, home / "keys") == [CARD]
    receipt = memory.redact("card", ["phone"])
    assert (receipt.status, receipt.count) == ("absent", 0)
    assert (recoverable(copy, home / "keys"), memory.read("card")) == ([], {"name": "Odile"})


def test_a_misspelt_field_or_key_is_absent_and_changes_nothing(memory):
    ref = memory.write("card", CARD)
    asked = [("card", "phnoe", None), ("cart", "phone", None), ("card", "phone", "elsewhere")]
    assert {memory.redact(key, field, namespace=where).status for key, field, where in asked} == {"absent"}
    assert memory.get("card").ref == ref


def test_an_expired_record_of_the_same_name_goes_whole(memory, home, clock):
    memory.write("card", CARD, ttl="1d")
    clock.advance(2 * DAY)
    ref = memory.write("card", {"name": "Odile"})
    receipt = memory.redact("card", ["phone"])
    assert (receipt.status, receipt.count, memory.get("card").ref) == ("erased", 1, ref)
    assert recoverable(home / "data", home / "keys") == [{"name": "Odile"}]


def test_derived_records_go_and_a_dry_run_says_so_first(memory):
    source = memory.write("card", CARD)
    memory.write("summary", "call 5550142", derived_from=[source])
    assert memory.redact("card", ["phone"], dry_run=True).count == 2
    assert memory.get("card").ref == source
    assert memory.redact("card", ["phone"]).count == 2
    assert list(contents(memory)) == ["card"]


def test_a_hold_keeps_the_field_until_its_release(memory, home):
    memory.write("card", CARD)
    hold = memory.hold(key="card", reference="L-1")
    assert memory.redact("card", ["phone"]).status == "held"
    assert memory.read("card") == {"name": "Odile", "home": CARD["home"]}
    assert memory.redact("card", ["phone"]).status == "held"
    memory.release(hold)
    assert "5550142" not in str(recoverable(home / "data", home / "keys"))
    assert memory.read("card")["name"] == "Odile"


def test_a_token_repeats_its_receipt_for_the_same_fields_only(memory):
    memory.write("card", CARD)
    first = memory.redact("card", ["phone"], idempotency_token="t")
    assert memory.redact("card", ["phone"], idempotency_token="t") == first
    with pytest.raises(unghost.InvalidInput, match="different forget"):
        memory.redact("card", ["name"], idempotency_token="t")


@pytest.mark.parametrize(
    ("value", "fields", "options"),
    [("text", ["phone"], {}), ([CARD], ["phone"], {}), (CARD, ["phone."], {}), (CARD, "phone", {"reference": "odile"})],
)
def test_a_bad_request_changes_nothing_and_repeats_no_name(memory, value, fields, options):
    ref = memory.write("odile", value)
    with pytest.raises(unghost.InvalidInput) as refusal:
        memory.redact("odile", fields, **options)
    assert "odile" not in everything_in(refusal.value).lower()
    assert "phone" not in everything_in(refusal.value)
    assert (memory.get("odile").ref, list(memory.receipts())) == (ref, [])


@pytest.mark.parametrize("old", ["a text", {"phone": "1", "phones": "2"}])
def test_an_expired_record_of_another_shape_does_not_stop_a_redaction(memory, clock, old):
    memory.write("card", old, ttl="1d")
    clock.advance(DAY)
    memory.write("card", CARD)
    assert memory.redact("card", ["phone", "phonee"]).status == "erased"


@pytest.mark.parametrize("by_mention", [False, True])
def test_what_was_never_to_be_embedded_stays_so(memory, home, by_mention):
    Extension(memory).put([draft("card", CARD).unembedded()])
    memory.forget_mentions("Odile", everywhere=True) if by_mention else memory.redact("card", "name")
    assert memory._home.read(lambda sides: read.find(sides, "card", ())).payload.vector == NEVER_EMBEDDED
