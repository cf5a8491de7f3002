"""The texts that people hand to unghost: receipts, policies, imports and other systems' answers."""

import base64
import io
import json
from contextlib import redirect_stdout, suppress

import msgspec
import typer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import unghost
from unghost.cli import evidence
from unghost.ledger import receipts
from unghost.store import imports, policy_source

from . import homes
from .mutations import in_text
from .oracle import SECRET, Target, require
from support import ROOT

_SIGNER = receipts.Signer(lambda: receipts.SigningKeys(Ed25519PrivateKey.from_private_bytes(bytes(32)), ()))
_PEM = _SIGNER.pem()
_FIELDS = ("id", "status", "count", "signals", "summary", "reference", "supersedes")

_POLICY = f"""scope = "erasure"
owner = "{SECRET}"
webhook = "https://example.invalid:8443/a?b"
witness_limit = "30d"
ttl = "1h 30m"
[namespaces."users/*"]
renew_on_read = true
promote_after_reads = 3
max_age = "2y"
[namespaces."{SECRET}/a"]
ttl = false
deadline = "1.5w"
scope = "visibility"
"""
_LINES = [
    {"key": SECRET, "value": {SECRET: [1, 2.5, None, "é"]}, "namespace": "a/b", "subjects": [SECRET], "ttl": "30d"},
    {"key": "k", "value": 1, "namespace": ["a"], "created_at": "2020-01-31T09:00:00Z", "expires_at": 4e9},
    {"key": "gone", "value": SECRET, "vector": [0.5, 1], "held": False},
]
_GRAPH = [
    {"type": "entity", "name": SECRET, "entityType": "person", "observations": [SECRET]},
    {"type": "entity", "name": SECRET, "entityType": "person", "observations": ["more"]},
    {"type": "relation", "from": SECRET, "to": "b|c", "relationType": "knows"},
]


def receipt(data, folder):
    verified, shown = unghost.verify_receipt(data, _PEM), json.loads(data.decode(json.detect_encoding(data)))
    payload = base64.b64decode(shown["envelope"]["payload"])
    signatures = [base64.b64decode(signature["sig"]) for signature in shown["envelope"]["signatures"]]
    require(_SIGNER.sign(payload).signatures[0].sig in signatures, "Only what the key signed verifies.")
    signed = msgspec.to_builtins(msgspec.json.decode(payload, type=receipts.Statement))
    for name in _FIELDS:
        three = (shown[name], msgspec.to_builtins(getattr(verified, name)), signed[name])
        require(len({json.dumps(each, sort_keys=True) for each in three}) == 1, "A receipt has the signed fields.")


def statement(data, folder):
    """Signed anew, and shown as its signer would show it, so that it gets past every check of the envelope."""
    envelope = _SIGNER.sign(data)
    with suppress(unghost.Error):
        unghost.verify_receipt(json.dumps({"envelope": msgspec.to_builtins(envelope)}), _PEM)
    receipt(receipts.from_envelope(envelope).to_json().encode(), folder)


def _statement_seeds(folder):
    with homes.opened(folder) as memory:
        memory.write_many([("a", SECRET), ("b", SECRET)], subjects=["alice"])
        erased = memory.forget("a", reference="DSR-1")
        memory.hold(subject="alice", reference="case 1")
        return [each._envelope.payload for each in (erased, memory.forget("b"))]


def _receipt_seeds(folder):
    return [receipts.from_envelope(_SIGNER.sign(payload)).to_json().encode() for payload in _statement_seeds(folder)]


def policy(data, folder):
    """No home is opened with it, since that could call the webhook that it names."""
    parsed = policy_source.parsed(lambda: data, "unghost.toml")
    namespaces = [(), ("users", "alice"), *parsed.namespaces]
    return parsed.terms(namespaces), parsed.ages, parsed.follows_reads, parsed.terms_vary


def import_file(data, folder):
    list(imports._drafts(io.BytesIO(data), (), imports.Graph()))  # Most inputs end here, without the cost of a home.
    homes.reset(folder)
    with homes.opened(folder) as memory:
        try:
            memory.import_file(io.BytesIO(data))
        except unghost.Error:
            require(len(memory.records()) == 2, "An import is all or nothing.")
            raise
        require(memory.read("gone") is None, "An import brings back nothing that was forgotten.")
        try:
            memory.import_file(io.BytesIO(_as_lines(memory.export(namespace="a")).encode()))
        except unghost.Error:
            require(False, "What was imported can be exported and imported again.")


def _as_lines(items):
    return "".join(f"{json.dumps(item, allow_nan=False)}\n" for item in items)


def _import_seeds(items):
    return lambda folder: [_as_lines(items).encode(), _as_lines(items[:1]).encode(), _as_lines(items).encode("utf-16")]


def check(data, folder):
    (folder / "answer.json").write_bytes(data)
    with redirect_stdout(io.StringIO()) as printed, suppress(typer.Exit):
        evidence.check(str(folder / "answer.json"), as_json=True)
    verdict = json.loads(printed.getvalue())
    require(verdict["status"] != "erased" or not verdict["signals"], "No verdict is `erased` in spite of a signal.")
    require(SECRET not in printed.getvalue(), "A verdict quotes no value.")


def _answer_seeds(folder):
    cases = json.loads((ROOT / "tests" / "fixtures" / "verdicts.json").read_bytes())
    return [json.dumps(case["input"]).replace("r1", SECRET).encode() for case in cases]


TARGETS = {
    "receipt": Target(receipt, _receipt_seeds, in_text),
    "statement": Target(statement, _statement_seeds, in_text),
    "policy": Target(policy, lambda folder: [_POLICY.encode(), _POLICY.encode("utf-16")], in_text),
    "import-lines": Target(import_file, _import_seeds(_LINES), in_text),
    "import-graph": Target(import_file, _import_seeds(_GRAPH), in_text),
    "check": Target(check, _answer_seeds, in_text),
}
