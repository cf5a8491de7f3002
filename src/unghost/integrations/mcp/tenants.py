"""Whose memory a request is for, and which receipts are theirs.

A receipt names no namespace. So each forget gets a reference that is a random nonce and a keyed hash of nonce and
namespace. It is signed, every later receipt of that forget keeps it, and without the keyring no two can be linked.
"""

import hashlib
import hmac
import os
import re
from dataclasses import dataclass, field

from unghost import Receipt, documents
from unghost.errors import InvalidInput
from unghost.extension import Extension
from unghost.rules import names
from unghost.rules.policy import suggest
from unghost.rules.vocabulary import word

ROOT = "/"

# With no separator it is one word, so that a key such as "mcp" is not taken for a name in the reference.
_FORMAT = "mcp1"
_NONCE_DIGITS = 12
_TAG_DIGITS = 20

MAX_FILE = 4 << 20

_FIELDS = ("token", "namespace", "subjects")
_LENGTHS = range(16, 513)
_CHARACTERS = re.compile(r"[A-Za-z0-9._~+/-]*=*")  # RFC 6750.
_ONE_A_LINE = 'Each line must be one whole object, such as {"token": "...", "namespace": "users/alice"}.'


@dataclass(frozen=True)
class Tenant:
    """Exactly one namespace, not those below it. Each write gets the subjects."""

    namespace: names.Namespace = field(repr=False)
    subjects: tuple[str, ...] = field(default=(), repr=False)
    untold: bool = field(
        default=False, compare=False
    )  # Nobody said whose its records are, not even that they are nobody's.


def tenant(namespace: object, subjects: object = None) -> Tenant:
    labels, about = names.namespace(None if namespace == ROOT else namespace), names.subjects(subjects)
    if any(name != name.strip() for name in labels + about):
        # Nobody would see it in a configuration, and a forget of that person would miss every write.
        raise InvalidInput("A namespace label or a subject starts or ends with a space. Remove it.")
    return Tenant(labels, about, untold=subjects is None)


def new_reference(home: Extension, owner: Tenant) -> str:
    return _reference(home, owner, os.urandom(_NONCE_DIGITS // 2).hex())


def own_receipt(home: Extension, owner: Tenant, receipt_id: str) -> Receipt | None:
    """The newest receipt of that forget. None if there is none, and also if it is somebody else's."""
    receipt = home.receipt(receipt_id)
    given = (receipt.reference if receipt else None) or ""
    expected = _reference(home, owner, given[len(_FORMAT) :][:_NONCE_DIGITS])
    return receipt if hmac.compare_digest(given.encode(), expected.encode()) else None


def _reference(home: Extension, owner: Tenant, nonce: str) -> str:
    tag = home.keyed_hash([_FORMAT, nonce, owner.namespace])
    return f"{_FORMAT}{nonce}{tag[:_TAG_DIGITS]}"


# Bearer tokens, each bound to a tenant. No error repeats a token or a name.


@dataclass(frozen=True)
class Grant:
    digest: bytes = field(repr=False)
    tenant: Tenant


def grant(token: object, owner: Tenant) -> Grant:
    text = token.strip() if isinstance(token, str) else ""
    if len(text) not in _LENGTHS:
        raise InvalidInput("A token must be text of 16 to 512 characters. Make one with `openssl rand -hex 32`.")
    if not _CHARACTERS.fullmatch(text):
        raise InvalidInput("A token may have only letters, digits and -._~+/= in it, so no space and no 'Bearer'.")
    return Grant(_digest(text), owner)


def position(grants: list[Grant], token: str) -> int | None:
    """It compares digests, and all of them, so the time tells neither a token's length nor its start."""
    digest = _digest(token.strip())
    found = [number for number, each in enumerate(grants) if hmac.compare_digest(each.digest, digest)]
    return found[0] if found else None


def parse(content: bytes) -> list[Grant]:
    """JSON lines."""
    grants: dict[bytes, Grant] = {}
    for number, line in enumerate(_lines(content), 1):
        if not line.strip():
            continue
        try:
            found = _grant_in(line.strip())
            if grants.setdefault(found.digest, found) != found:
                raise InvalidInput("An earlier line binds the same token to something else.")
        except InvalidInput as error:
            raise InvalidInput(f"Line {number} of the file of tokens: {error}") from None
    if not grants:
        raise InvalidInput(f"The file of tokens is empty. {_ONE_A_LINE}")
    return list(grants.values())


def _lines(content: bytes) -> list[str]:
    try:
        return re.split("\r\n?|\n", documents.decode(content))
    except UnicodeError:
        pass  # It holds the whole file, and must not be chained.
    raise InvalidInput("The file of tokens is not Unicode text; save it as UTF-8.")


def _grant_in(line: str) -> Grant:
    if not line.startswith("{") or line == "{":
        raise InvalidInput(f"It is not a JSON object. {_ONE_A_LINE}")
    given = documents.parse(line, "It", MAX_FILE)
    fields = {word(name): value for name, value in given.items()}
    for name in fields.keys() - set(_FIELDS):
        raise InvalidInput(f"It has an unknown field. {suggest(name, _FIELDS)}")
    if len(fields) != len(given):
        raise InvalidInput("It names the same field twice.")
    for name in ("token", "namespace"):
        if fields.get(name) is None:
            raise InvalidInput(f"It has no '{name}'.")
    return grant(fields["token"], tenant(fields["namespace"], fields.get("subjects")))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
