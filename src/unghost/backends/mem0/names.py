"""Keys and memory ids. mem0 knows only UUIDs, so any other name is hashed into one and kept in the payload."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Any

from unghost.guard.protocol import Name, Namespace

FIELD = "unghost_name"
CONVERSATIONS = ("mem0-messages",)  # The namespace in which a key is a `session_scope` of the messages table.

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_DERIVED = "756e6768"


def is_id(key: str, namespace: Namespace) -> bool:
    return not namespace and _UUID.fullmatch(key) is not None


def is_derived(memory_id: str) -> bool:
    return memory_id.startswith(_DERIVED) and memory_id[14] == "8"


def encode(key: str, namespace: Namespace) -> str:
    return json.dumps([*namespace, key])


def id_of(key: str, namespace: Namespace) -> str:
    if is_id(key, namespace):
        return key.lower()
    digits = hashlib.sha256(encode(key, namespace).encode()).hexdigest()
    # Version 8, which mem0 never issues.
    return f"{_DERIVED}-{digits[:4]}-8{digits[4:7]}-8{digits[7:10]}-{digits[10:22]}"


def name_of(memory_id: str, payload: dict[str, Any]) -> Name:
    with suppress(KeyError, TypeError, ValueError):
        *labels, key = json.loads(payload[FIELD])
        # An application may copy one memory's metadata to another, and the name with it.
        if id_of(key, tuple(labels)) == memory_id:
            return tuple(labels), key
    return (), memory_id
