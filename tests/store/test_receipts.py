import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

import unghost

from support import sql
from support.sides import on_server


@pytest.fixture
def receipt(memory):
    memory.write("key-canary", "value-canary", namespace="ns-canary", subjects=["subject-canary"])
    memory.write("key-canary", "value-canary", namespace="ns-canary")
    return memory.forget_subject("subject-canary", reference="DSR-7", idempotency_token="token-canary")


def statement(receipt):
    return json.loads(base64.b64decode(json.loads(receipt.to_json())["envelope"]["payload"]))


def with_payload(shown, **changes):
    payload = json.loads(base64.b64decode(shown["envelope"]["payload"])) | changes
    envelope = shown["envelope"] | {"payload": base64.b64encode(json.dumps(payload).encode()).decode()}
    return shown | changes | {"envelope": envelope}


def test_a_receipt_verifies_however_it_was_saved(memory, receipt):
    text = receipt.to_json()
    for saved in (
        receipt,
        text,
        text.encode("utf-16"),
        json.dumps(json.loads(text), sort_keys=True).encode("utf-8-sig"),
    ):
        assert unghost.verify_receipt(saved, memory.public_key()) == receipt


def test_securesystemslib_verifies_it_too(memory, receipt):
    shown = json.loads(receipt.to_json())
    key = SSlibKey.from_crypto(
        load_pem_public_key(memory.public_key().encode()), shown["envelope"]["signatures"][0]["keyid"]
    )
    assert Envelope.from_dict(json.loads(receipt.to_json())["envelope"]).verify([key], 1)
    with pytest.raises(VerificationError):
        Envelope.from_dict(with_payload(shown, count=2)["envelope"]).verify([key], 1)


def test_it_names_random_ids_and_its_place_in_the_chain(home, memory):
    ref = memory.write("k", 1)
    signed = statement(memory.forget("k"))
    assert signed["records"] == [{"id": ref.id, "version": 1}]
    copies = ["data", "keyring", *["snapshots"] * on_server("keys"), "copies"]
    assert [check["copy"].split()[0] for check in signed["checked"]] == copies
    assert "unregistered copies of the keyring" in signed["not_covered"]
    previous = "00" * 32
    for (body,) in sql(home, "SELECT body FROM ledger ORDER BY position"):
        assert json.loads(body)["previous"] == previous
        previous = hashlib.sha256(body).hexdigest()
    assert signed["ledger"] == {"position": 3, "hash": previous}


def test_neither_receipt_nor_ledger_holds_a_name(home, receipt):
    public = f"{receipt!r} {receipt.to_json()} {statement(receipt)} {sql(home, 'SELECT * FROM ledger')}"
    assert "DSR-7" in public
    assert "canary" not in public
    assert hashlib.sha256(b"subject-canary").hexdigest()[:16] not in public


@pytest.mark.parametrize(
    "forge",
    [
        lambda shown: shown | {"status": "absent"},
        lambda shown: shown | {"count": 2},
        lambda shown: shown | {"count": True},
        lambda shown: shown | {"signals": [{"code": "residue"}]},
        lambda shown: shown | {"summary": "All is well."},
        lambda shown: shown | {"reference": "DSR-8"},
        lambda shown: shown | {"certified": True},
        lambda shown: {name: value for name, value in shown.items() if name != "signals"},
        lambda shown: with_payload(shown, count=2),
        lambda shown: shown | {"envelope": shown["envelope"] | {"signatures": []}},
        lambda shown: shown | {"envelope": shown["envelope"] | {"payloadType": "text/plain"}},
        lambda shown: shown | {"envelope": shown["envelope"] | {"payload": "!"}},
        lambda shown: shown | {"envelope": None},
        lambda shown: [shown],
    ],
)
def test_a_changed_receipt_is_invalid(memory, receipt, forge):
    with pytest.raises(unghost.InvalidReceipt):
        unghost.verify_receipt(json.dumps(forge(json.loads(receipt.to_json()))), memory.public_key())


def test_a_second_status_field_cannot_show_people_something_else(memory, receipt):
    with pytest.raises(unghost.InvalidInput, match="twice"):
        unghost.verify_receipt('{"status": "hidden",' + receipt.to_json()[1:], memory.public_key())


def test_only_the_supplied_key_is_trusted(receipt, tmp_path):
    with unghost.open(tmp_path / "other") as other, pytest.raises(unghost.InvalidReceipt):
        unghost.verify_receipt(receipt, other.public_key())
    for junk in ("", "not a key", None):
        with pytest.raises(unghost.InvalidInput):
            unghost.verify_receipt(receipt, junk)


def test_a_receipt_shows_what_was_signed(memory):
    ref = memory.write("k", 1)
    receipt = unghost.verify_receipt(memory.forget("k").to_json(), memory.public_key())
    assert receipt.records == (ref,)
    assert receipt.issued_at == "2027-01-15T08:00:00.000Z"
    assert "1 of 1 keys read back as destroyed" in [check.result for check in receipt.checked]
    assert "unregistered copies of the keyring" in receipt.not_covered
