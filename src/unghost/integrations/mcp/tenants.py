"""Whose memory a request is for, and which receipts are theirs.

A receipt names no namespace. So each forget gets a reference that is a random nonce and a keyed hash of nonce and
namespace. It is signed, every later receipt of that forget keeps it, and without the keyring no two can be linked.
"""

import hmac
import os
from dataclasses import dataclass, field

from unghost.errors import InvalidInput
from unghost.ledger.receipts import Receipt
from unghost.store import names
from unghost.store.crypto import token_tag
from unghost.store.memory import Memory

ROOT = "/"

# With no separator it is one word, so that a key such as "mcp" is not taken for a name in the reference.
_FORMAT = "mcp1"
_NONCE_DIGITS = 12
_TAG_DIGITS = 20


@dataclass(frozen=True)
class Tenant:
    """Exactly one namespace, not those below it. Each write gets the subjects."""

    namespace: names.Namespace = field(repr=False)
    subjects: tuple[str, ...] = field(default=(), repr=False)


def tenant(namespace: object, subjects: object = None) -> Tenant:
    labels, about = names.namespace(None if namespace == ROOT else namespace), names.subjects(subjects)
    if any(name != name.strip() for name in labels + about):
        # Nobody would see it in a configuration, and a forget of that person would miss every write.
        raise InvalidInput("A namespace label or a subject starts or ends with a space. Remove it.")
    return Tenant(labels, about)


def new_reference(memory: Memory, owner: Tenant) -> str:
    return _reference(memory, owner, os.urandom(_NONCE_DIGITS // 2).hex())


def own_receipt(memory: Memory, owner: Tenant, receipt_id: str) -> Receipt | None:
    """The newest receipt of that forget. None if there is none, and also if it is somebody else's."""
    receipt = memory._receipt(receipt_id)
    given = (receipt.reference if receipt else None) or ""
    expected = _reference(memory, owner, given[len(_FORMAT) :][:_NONCE_DIGITS])
    return receipt if hmac.compare_digest(given.encode(), expected.encode()) else None


def _reference(memory: Memory, owner: Tenant, nonce: str) -> str:
    tag = memory._home.read(lambda sides: token_tag(sides.keyring.root_key, [_FORMAT, nonce, owner.namespace]))
    return f"{_FORMAT}{nonce}{tag.hex()[:_TAG_DIGITS]}"
