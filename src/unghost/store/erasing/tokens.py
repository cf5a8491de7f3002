"""Idempotency tokens. Only keyed hashes are kept, since a caller's token can be anything."""

from collections.abc import Sequence
from typing import NamedTuple

from unghost.errors import InvalidInput
from unghost.ledger.chain import Entry
from unghost.store.crypto import token_tag
from unghost.store.storage import Sides


class Token(NamedTuple):
    tag: bytes | None
    request: str  # The token together with what it asked for.


NONE = Token(None, "")


def tagged(sides: Sides, token: str | None, asked: Sequence[object]) -> Token:
    if token is None:
        return NONE
    return Token(token_tag(sides.keyring.root_key, [token]), token_tag(sides.keyring.root_key, [token, *asked]).hex())


def earlier(sides: Sides, token: Token) -> Entry | None:
    intent = sides.journal.intent_of(token.tag) if token.tag else None
    if intent and intent.request != token.request:
        # Its receipt would say `erased` about something else.
        raise InvalidInput("This idempotency token was already used for a different forget.")
    return intent
