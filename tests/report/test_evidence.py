"""The evidence file: an auditor verifies it alone, and each check has a file that must fail it."""

import base64
import io
import json
import random
import shutil
import tracemalloc
import warnings
import zipfile
from hashlib import sha256

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import unghost
from unghost import InvalidInput, InvalidReceipt
from unghost.ledger import receipts
from unghost.ledger.receipts import MANIFEST_TYPE, PAYLOAD_TYPE, Signer, SigningKeys
from unghost.report import evidence, verify, write
from unghost.store.report_data import signer_of

from support import ROOT, copy_of, posix_only, put_back, sql

MANIFEST, PAGE, RECEIPTS, LEDGER, STATE = "manifest.json", "report.html", "receipts.jsonl", "ledger.jsonl", "state.json"


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def packed(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive, warnings.catch_warnings(action="ignore"):
        for name, member in members.items() if isinstance(members, dict) else members:
            archive.writestr(name, member)
    return content.getvalue()


def payload_of(envelope):
    return base64.b64decode(envelope["payload"])


def stranger():
    key = Ed25519PrivateKey.generate()
    return Signer(lambda: SigningKeys(key, ()))


class File:
    """An evidence file's members, and the key that can sign whatever is made of them."""

    def __init__(self, memory, path):
        write(memory, path)
        self.path, self.members = path, unpacked(path)
        self.pem, self.signer = memory.public_key(), signer_of(memory)
        self.manifest = json.loads(payload_of(json.loads(self.members[MANIFEST])))

    def lines(self, name):
        return self.members[name].splitlines(keepends=True)

    def signed(self, changed=(), signer=None, kind=MANIFEST_TYPE, **fields):
        members = {name: content for name, content in self.members.items() if name != MANIFEST} | dict(changed)
        digests = {name: {"size": len(each), "sha256": sha256(each).hexdigest()} for name, each in members.items()}
        payload = json.dumps(self.manifest | {"members": digests} | fields).encode()
        return packed({MANIFEST: msgspec.json.encode((signer or self.signer).sign(payload, kind))} | members)

    def reissued(self, signer=None, **fields):
        """The receipts, with the last one signed again."""
        *others, last = self.lines(RECEIPTS)
        statement = receipts.statement_of(receipts.unverified(json.loads(last)))
        receipt = receipts.issue(msgspec.structs.replace(statement, **fields), signer or self.signer)
        return {RECEIPTS: b"".join(others) + msgspec.json.encode(receipts.document_of(receipt)) + b"\n"}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Of two erased requests and a held one. No test changes it."""
    folder = tmp_path_factory.mktemp("evidence")
    with unghost.open(folder / "home") as memory:
        memory.write_many([("a", 1), ("b", 2), ("c", 3)])
        memory.hold(key="c", reference="LEGAL-1")
        for number, key in enumerate("abc"):
            memory.forget(key, reference=f"T-{number}")
        yield File(memory, folder / "evidence.zip")


def test_an_auditor_gets_the_owners_report_with_only_the_key(lived_in, across, home, tmp_path):
    written, pem = write(lived_in, tmp_path / "e.zip"), lived_in.public_key()
    write(lived_in, tmp_path / "r.html")
    assert verify(tmp_path / "e.zip", pem) == written
    assert len(written.requests) == 6
    assert unpacked(tmp_path / "e.zip")[PAGE] == (tmp_path / "r.html").read_bytes()


def test_it_holds_no_name_and_no_value(lived_in, across, tmp_path):
    made = File(lived_in, tmp_path / "e.zip")
    envelopes = [json.loads(made.members[MANIFEST]), *(json.loads(line)["envelope"] for line in made.lines(RECEIPTS))]
    # Base64 is searched decoded, since it has any two letters by chance.
    everything = b"".join([*made.members.values(), *map(payload_of, envelopes)])
    assert [text for text in (b"T-across", b"tickets", b"LEGAL-1") if text not in everything] == []
    names = (b"zq-", b"Alder", b"drafts", b"parcel", b"PRIVATE KEY", bytes(tmp_path))
    assert [text for text in names if text in everything] == []


def test_each_line_is_a_receipt_that_verifies_alone(file):
    statuses = [unghost.verify_receipt(line, file.pem).status for line in file.lines(RECEIPTS)]
    assert statuses == ["erased", "erased", "held"]


def test_packing_and_signing_it_again_changes_nothing(file):
    """So the files below fail for what was changed in them."""
    assert verify(packed(file.members), file.pem) == verify(file.path, file.pem)
    assert verify(file.signed(file.reissued()), file.pem) == verify(file.path, file.pem)


def without(members, name):
    return {each: content for each, content in members.items() if each != name}


def edited(file, name, old, new):
    assert old in file.members[name]
    return {name: file.members[name].replace(old, new)}


def relabelled(file):
    """A manifest that was signed as a receipt."""
    members = unpacked(io.BytesIO(file.signed(kind=PAYLOAD_TYPE)))
    return packed(members | {MANIFEST: members[MANIFEST].replace(PAYLOAD_TYPE.encode(), MANIFEST_TYPE.encode())})


BY_ANYONE = {
    "an edited page": (lambda f: packed(f.members | edited(f, PAGE, b">Held<", b">Gone<")), "report.html is not"),
    "a longer page": (lambda f: packed(f.members | {PAGE: f.members[PAGE] + b" "}), "report.html is not"),
    "an edited ledger": (lambda f: packed(f.members | edited(f, LEDGER, b"T-1", b"T-9")), "ledger.jsonl is not"),
    "edited receipts": (lambda f: packed(f.members | edited(f, RECEIPTS, b"T-1", b"T-9")), "receipts.jsonl is not"),
    "an edited state": (lambda f: packed(f.members | edited(f, STATE, b"L-1", b"L-9")), "state.json is not"),
    "a missing member": (lambda f: packed(without(f.members, RECEIPTS)), "lacks receipts.jsonl"),
    "no manifest": (lambda f: packed(without(f.members, MANIFEST)), "no manifest.json"),
    "an extra member": (lambda f: packed(f.members | {"../public.pem": f.pem}), "does not list"),
    "two pages": (lambda f: packed([(PAGE, b"All done"), *f.members.items()]), "two members"),
    "another zip in front": (lambda f: packed({PAGE: b"All done"}) + packed(f.members), "packed again"),
    "a header with another method": (lambda f: packed(f.members).replace(b"\0\0\10\0", bytes(4), 1), "packed again"),
    "bytes behind": (lambda f: packed(f.members) + b"more", "packed again"),
    "a cut": (lambda f: packed(f.members)[:-100], "cut short"),
    "nothing": (lambda f: b"", "cut short"),
    "a long directory": (lambda f: packed({f"{n:0200}": b"" for n in range(300)}), "not an evidence file as"),
    "another method": (lambda f: packed(f.members, zipfile.ZIP_BZIP2), "method"),
    "a manifest that is no envelope": (lambda f: packed(f.members | {MANIFEST: b"[" * 9999}), "malformed"),
    "a stranger's signature": (lambda f: f.signed(signer=stranger()), "another key signed it"),
    "a receipt as the manifest": (
        lambda f: packed(f.members | {MANIFEST: json.dumps(json.loads(f.lines(RECEIPTS)[0])["envelope"])}),
        "does not hold an unghost manifest",
    ),
    "a receipt's signature": (relabelled, "signature does not match"),
}
BY_THE_KEYS_HOLDER = {
    "another member": (lambda f: f.signed({"notes.txt": b""}), "does not list the members"),
    "another home": (lambda f: f.signed(home="0" * 32), "manifest's home"),
    "no ledger": (lambda f: f.signed({LEDGER: b""}), "does not begin"),
    "a ledger without its end": (lambda f: f.signed({LEDGER: b"".join(f.lines(LEDGER)[:-2])}), "does not end"),
    "an edited entry": (lambda f: f.signed(edited(f, LEDGER, b"T-1", b"T-9")), "chain is broken"),
    "a gap": (lambda f: f.signed({LEDGER: b"".join(f.lines(LEDGER)[:2] + f.lines(LEDGER)[4:])}), "chain is broken"),
    "an entry twice": (lambda f: f.signed({LEDGER: f.lines(LEDGER)[0] + f.members[LEDGER]}), "Line 2 of ledger"),
    "a missing receipt": (lambda f: f.signed({RECEIPTS: b"".join(f.lines(RECEIPTS)[:-1])}), "1 receipt missing"),
    "a receipt twice": (
        lambda f: f.signed({RECEIPTS: f.members[RECEIPTS] + f.lines(RECEIPTS)[0]}),
        "1 receipt missing",
    ),
    "an edited receipt": (lambda f: f.signed(edited(f, RECEIPTS, b'"held"', b'"erased"')), "Line 3 of receipts"),
    "a stranger's receipt": (lambda f: f.signed(f.reissued(stranger())), "1 receipt missing"),
    "another status": (lambda f: f.signed(f.reissued(status=unghost.Status.ERASED)), "1 receipt missing"),
    "another id": (lambda f: f.signed(f.reissued(id="0" * 32)), "1 receipt missing"),
    "a time that is none": (lambda f: f.signed(f.reissued(requested_at="soon")), "malformed"),
    "no state": (lambda f: f.signed({STATE: b"{}"}), "state.json is malformed"),
}
FORGERIES = BY_ANYONE | BY_THE_KEYS_HOLDER


@pytest.mark.parametrize("name", FORGERIES)
def test_it_is_invalid_with(file, name):
    forge, message = FORGERIES[name]
    with pytest.raises(InvalidReceipt, match=message):
        verify(forge(file), file.pem)


def test_a_manifest_is_no_receipt(file):
    shown = json.loads(file.lines(RECEIPTS)[0])
    envelope = msgspec.to_builtins(file.signer.sign(payload_of(shown["envelope"]), MANIFEST_TYPE))
    for kind in (MANIFEST_TYPE, PAYLOAD_TYPE):
        with pytest.raises(InvalidReceipt):
            unghost.verify_receipt(json.dumps(shown | {"envelope": envelope | {"payloadType": kind}}), file.pem)


def test_a_newer_format_asks_for_an_upgrade(file):
    with pytest.raises(InvalidInput, match="Upgrade"):
        verify(file.signed({"more.json": b""}, format=2), file.pem)


def test_leaving_a_case_out_of_the_state_does_not_complete_it(file):
    state = json.dumps(json.loads(file.members[STATE]) | {"cases": {}}).encode()
    report = verify(file.signed({STATE: state}), file.pem)
    assert [each.outcome for each in report.requests] == ["erased", "erased", "failed"]


@pytest.mark.parametrize("name", [MANIFEST, PAGE])
@pytest.mark.parametrize("admitted", [True, False])
def test_a_bomb_is_not_unpacked(file, name, admitted):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for each, member in (file.members | {name: bytes(8 << 20)}).items():
            archive.writestr(each, member)
        info = archive.getinfo(name)
        if not admitted:
            info.file_size = len(file.members[name])
    with content.getbuffer() as raw:
        raw[info.header_offset + 22 : info.header_offset + 26] = info.file_size.to_bytes(4, "little")
    tracemalloc.start()
    try:
        with pytest.raises(InvalidReceipt, match=name):
            verify(content.getvalue(), file.pem)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_a_member_over_the_limit_is_neither_written_nor_read(file, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "MAX_MEMBER", 1000)
    with pytest.raises(InvalidReceipt, match="larger than"):
        verify(file.path, file.pem)
    with pytest.raises(InvalidInput, match="too large"):
        write(memory, tmp_path / "e.zip")


def test_a_changed_byte_is_an_error_or_changes_nothing(file, tmp_path):
    whole, expected, chance = file.path.read_bytes(), verify(file.path, file.pem), random.Random(1)
    for offset in (*range(60), *range(len(whole) - 320, len(whole)), *chance.sample(range(len(whole)), 60)):
        changed = whole[:offset] + bytes([whole[offset] ^ chance.randrange(1, 256)]) + whole[offset + 1 :]
        (tmp_path / "e.zip").write_bytes(changed)
        try:
            assert verify(tmp_path / "e.zip", file.pem) == expected
        except InvalidReceipt:
            continue


def test_after_a_rotation_it_needs_the_earlier_keys_and_takes_none_from_the_file(memory, cli, tmp_path):
    memory.forget("key")
    before = File(memory, tmp_path / "before.zip")
    assert cli("keys", "rotate").code == 0
    memory.forget("key")
    after = File(memory, tmp_path / "after.zip")
    assert len(verify(after.path, after.pem).requests) == 2
    assert b"BEGIN PUBLIC KEY" in after.members[LEDGER]
    with pytest.raises(InvalidReceipt, match="another key"):
        verify(after.path, before.pem)
    with pytest.raises(InvalidReceipt, match="earlier keys"):
        verify(after.path, after.pem.removesuffix(before.pem))
    assert "An earlier key signed it" in cli("verify", before.path).err
    assert cli("verify", after.path).err == ""


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE receipts SET envelope = x'00'",
        "DELETE FROM receipts",
        "UPDATE ledger SET body = 'text' WHERE position = 2",
        "DELETE FROM ledger",
    ],
)
def test_a_damaged_home_gets_its_file_and_that_does_not_verify(memory, home, tmp_path, damage):
    memory.forget("key")
    pem = memory.public_key()
    sql(home, damage)
    assert not write(memory, tmp_path / "e.zip").complete
    with pytest.raises(InvalidReceipt):
        verify(tmp_path / "e.zip", pem)


@pytest.mark.parametrize("fixture", ["format-1.zip", "format-1-guard.zip"])
def test_a_released_home_gives_a_file_that_verifies(fixture, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / fixture, tmp_path / "old")
    with unghost.open(next((tmp_path / "old").rglob("keys")).parent, create=False) as memory:
        written = write(memory, tmp_path / "e.zip")
        assert verify(tmp_path / "e.zip", memory.public_key()) == written


# The command


def test_the_command_needs_no_home_and_an_open_case_is_not_done(file, cli, home, tmp_path):
    (tmp_path / "public.pem").write_text(file.pem)
    ran = cli("verify", file.path, "--key", "public.pem")
    assert ran.code == 1
    assert ran.out.startswith("The evidence is valid, but:\n  1 request waiting for the release of a legal hold.")
    assert "Requests: 2 erased, 1 held." in ran.out
    assert "T-2" in ran.out
    told = cli("verify", "-", "--key", "public.pem", "--json", stdin=file.path.read_bytes()).json
    assert (told["valid"], told["ok"], told["complete"]) == (True, False, False)
    assert [each["outcome"] for each in told["report"]["tickets"]] == ["erased", "erased", "held"]
    assert not home.exists()


def test_the_command_refuses_a_bad_file_in_a_sentence(cli, memory, tmp_path):
    (tmp_path / "e.zip").write_text("subject\nann\n")
    ran = cli("verify", "e.zip")
    assert ran.code == 1
    assert ran.out.startswith("Invalid. This is not an evidence file")
    assert cli("verify", "e.zip", "--json").json["valid"] is False
    assert cli("verify", "missing.zip").code == 2


def test_require_and_strict_go_by_each_requests_newest_receipt(cli, memory):
    def unmet(*options):
        cli("report", "e.zip")
        ran = cli("verify", "e.zip", "--json", *options)
        assert ran.code == bool(ran.json["unmet"])
        return ran.json["unmet"]

    assert unmet() == []
    assert unmet("--require", "erased") == ["It holds no request, so none is erased."]
    memory.write("key", "v")
    hold = memory.hold(key="key", reference="LEGAL-1")
    memory.forget("key")
    memory.release(hold)
    assert unmet("--require", "erased", "--strict") == []
    memory.write("key", "v", subjects=["ann"])
    memory.forget_subject("Ann")
    assert unmet() == []
    assert unmet("--require", "erased", "--strict") == ["1 request is not erased.", "1 request has a caution."]


@posix_only
def test_a_restore_shows_and_its_loss_fails_strict(cli, memory, home):
    memory.write("key", "v")
    backup = copy_of(home / "data")
    memory.forget("key")
    put_back(backup, home / "data")
    cli("report", "e.zip")
    assert "valid, but:\n  The data was restored" in cli("verify", "e.zip").out
    memory.finish_restore()
    cli("report", "e.zip")
    assert (ran := cli("verify", "e.zip")).code == 0
    assert "Lost entries, warning" in ran.out
    assert cli("verify", "e.zip", "--strict").code == 1


def test_the_receipt_for_the_homes_share_does_not_pass_for_the_requests(across, memory, cli, tmp_path):
    (part,) = [line for line in File(memory, tmp_path / "e.zip").lines(RECEIPTS) if "part_of" in json.loads(line)]
    assert "only for the home's share" in cli("verify", "-", stdin=part).out
    assert cli("verify", "-", "--require", "erased", stdin=part).code == 1


def test_it_does_not_replace_a_zip_of_other_reports(cli, memory, tmp_path):
    cli("report", "r.json")
    content = packed({"r.json": (tmp_path / "r.json").read_bytes()}, zipfile.ZIP_STORED)
    (tmp_path / "e.zip").write_bytes(content)
    assert cli("report", "e.zip").code == 2
    assert (tmp_path / "e.zip").read_bytes() == content
