"""Record layouts: which part of an integration's record is the user's, for a forget of mentions.

An integration's own field names, counters and keys mention nobody, and a marker in their place would leave it
unable to read its records. What a layout does not understand is searched as the user's.

Ours are listed here, so that a process without their frameworks searches them alike.
"""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from unghost.errors import InvalidInput
from unghost.rules.messages import role_of
from unghost.rules.names import Namespace
from unghost.store.drafts import Draft
from unghost.store.erasure.conversations import Parts, Walk

ENTRY_POINTS = "unghost.layouts"

_ADK_SESSIONS = "adk-sessions"
_SESSION_KEY = re.compile("head|[0-9]{12}")
_MESSAGE_KEY = re.compile("message/[0-9]{12}")
_NAMED_PLAINLY = ("thread", "tally")
_THREAD_KEY = re.compile("(latest|checkpoint|writes|past|blob)/[0-9a-f]{32}(/[0-9]+)?")


class Content(NamedTuple):
    """What a record says, as plain data in which every text, number and field name is searched."""

    parts: Sequence[Any]
    opaque: bool = False  # Some of it could not be decoded, which keeps the forget from `erased`.


class Metadata(NamedTuple):
    """A part of a `Content` that a program wrote, such as a model's name. A word in it is only a near miss."""

    value: Any


UNREAD_FILE = Metadata(())  # Among a record's parts, it stands for an attached document that no search can read.


class RecordLayout:
    """How an integration lays out its records. As it stands, it is that of a plain record: all of it is the user's."""

    label = ""  # The namespace label that the integration adds, which names nobody.
    own_keys = False  # The integration makes up the keys, so they are not searched.
    indivisible = False  # The records of a namespace refer to each other, so a mention in one forgets them all.
    random_ids = False  # It has no effect, since a part of a UUID is a mention in no record.
    opaque_reason = "an integration's record could not be searched; forget its namespace"  # It goes into receipts.

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        """Whether a record is the integration's. Go by its shape too: one that nobody owns is searched whole."""
        return False

    def content(self, key: str, value: Any) -> Content:
        return Content([value])

    def redacted(self, key: str, value: Any, clean: Callable[[Any], Any]) -> Any:
        """Return the value with `clean` applied to the user's part, or None to have the record forgotten whole."""
        return clean(value)


PLAIN = RecordLayout()


@cache
def installed() -> dict[str, RecordLayout | str]:
    """Return the layouts of installed packages by name. For one that does not load there is the reason."""
    from importlib.metadata import entry_points

    found: dict[str, RecordLayout | str] = {}
    for point in entry_points(group=ENTRY_POINTS):
        try:
            layout = point.load()()
        except Exception as error:  # noqa: BLE001 - It is another package's code.
            layout = error
        name = point.name if point.name not in found else f"{point.name} {point.value}"
        found[name] = layout if isinstance(layout, RecordLayout) else f"{point.value} gives a {type(layout).__name__}"
    return found


def known() -> tuple[RecordLayout, ...]:
    """Return our layouts and those of installed packages. Without one of them a mention could be missed: refuse."""
    for broken in (each for each in installed().values() if isinstance(each, str)):
        raise InvalidInput(
            f"The record layout {broken}, so its records cannot be searched. Nothing was changed. "
            "Mend or uninstall that package."
        )
    return (*_OURS, *(each for each in installed().values() if not isinstance(each, str)))


def claimed(drafts: list[Draft]) -> list[Draft]:
    """Name in each draft the installed layout that owns it, so that a process without that layout knows of it.

    Finding the layouts is slow, so it is left out in a program that has not loaded the door for integrations.
    """
    if "unghost.extension" not in sys.modules or not installed():
        return drafts
    return [replace(draft, layout=_owner(draft)) for draft in drafts]


def _owner(draft: Draft) -> str | None:
    value = msgspec.json.decode(draft.value)
    for name, layout in installed().items():
        with suppress(Exception):  # It is another package's code, and must not stop a write.
            if not isinstance(layout, str) and layout.owns(draft.namespace, draft.key, value):
                return name
    return None


def owner(among: Sequence[RecordLayout], namespace: Namespace, key: str, value: Any) -> RecordLayout:
    return next((layout for layout in among if layout.owns(namespace, key, value)), PLAIN)


def is_encoded(layout: RecordLayout, key: str, value: Any) -> bool:
    """Whether a record may say something that its JSON does not show."""
    if layout is MESSAGE:
        return "rest" in value
    return layout not in (PLAIN, MEMORY_FILE, SESSION, *_ADK) and not (layout is THREAD and key == "thread")


def edited(layout: RecordLayout, key: str, value: Any, walk: Walk) -> Any:
    """Return a record's value as a walk leaves it, or None if no such value can stand in for it."""
    if isinstance(layout, Conversation):
        return layout.walked(key, value, walk)
    return layout.redacted(key, value, walk.data)


def searchable(namespace: Namespace, key: str, encoded: bytes) -> bool:
    """Whether a search may return a record. An integration's counters and checkpoints are nobody's memory."""
    if namespace[-2:-1] in ((SESSION.label,), (_ADK_SESSIONS,)):
        return key != "head" or not SESSION.owns(namespace, key, msgspec.json.decode(encoded))
    return not THREAD.owns(namespace, key, msgspec.json.decode(encoded) if key in _NAMED_PLAINLY else None)


def message_in(namespace: Namespace, key: str, value: Any) -> Any:
    """Return the message that a record of a thread or a session holds, or that ADK remembers, or None."""
    if MESSAGE.owns(namespace, key, value):
        return value["message"]
    if _ADK_MEMORY.owns(namespace, key, value):
        return {"role": "system", "content": value["said"].get("text", "")}
    item = value.get("item") if SESSION.owns(namespace, key, value) else None
    if item and namespace[-2] == _ADK_SESSIONS:
        return {"role": role_of(item[0]), "content": item}
    return item


def is_needed(value: Any) -> bool:
    """Whether the rest of a session depends on this record, which is one of a call and its result, or a rewind."""
    is_paired = isinstance(value["item"], dict) and "call_id" in value["item"]
    return is_paired or "actions.rewind_before_invocation_id" in value.get("about", ())


def follows_an_event(namespace: Namespace, key: str, value: Any) -> bool:
    """Whether ADK would remember this again from its session, or it is the mark that keeps it from doing so."""
    return _ADK_MEMORY.owns(namespace, key, value) and ("timestamp" in value["about"] or not value["said"])


class _MemoryFile(RecordLayout):
    """A file of Anthropic's memory tool."""

    label = "anthropic-memory"

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        return self.label in namespace and isinstance(value, dict) and value.keys() == {"v", "text"} and value["v"] == 1

    def content(self, key: str, value: Any) -> Content:
        return Content([value["text"]])

    def redacted(self, key: str, value: Any, clean: Callable[[Any], Any]) -> Any:
        return value | {"text": clean(value["text"])}


class Conversation(RecordLayout):
    """One of ours that has messages. A `Walk` both reads and edits it."""

    own_keys = True

    def walked(self, key: str, value: Any, walk: Walk) -> Any:
        raise NotImplementedError

    def content(self, key: str, value: Any) -> Content:
        self.walked(key, value, found := Parts())
        return Content([*found.said, Metadata(found.noted), *[UNREAD_FILE] * found.has_unread_file], found.opaque)


class _Session(Conversation):
    """An item or the head of an OpenAI session, or an event or the head of an ADK session."""

    label = "openai-sessions"

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        if namespace[-2:-1] not in ((self.label,), (_ADK_SESSIONS,)) or not _SESSION_KEY.fullmatch(key):
            return False
        if namespace[-2] == _ADK_SESSIONS:
            return _is_of_an_adk_session(value)
        match value:
            case {"v": 1, "item": _, **rest} | {"v": 1, "length": int(), "epoch": int(), **rest}:
                return not rest
        return False

    def walked(self, key: str, value: Any, walk: Walk) -> Any:
        if "about" in value:
            return walk.event_record(value)
        return value | {"item": walk.message(value["item"])} if "item" in value else value


def _is_of_an_adk_session(value: Any) -> bool:
    match value:
        case {"v": 1, "length": int(), "epoch": int(), "updated": float() | int(), **rest}:
            return not rest
        case {"v": 1, "item": list(), "about": dict(), "more": dict(), "state": dict(deltas), **rest}:
            return not rest and all(isinstance(each, dict) for each in deltas.values())
    return False


class _AdkState(Conversation):
    """The present state of an ADK app, user or session."""

    def __init__(self, label: str) -> None:
        self.label = label

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        match key, value:
            case "state", {"v": 1, "state": dict(), **rest}:
                return self.label in namespace and not rest
        return False

    def walked(self, key: str, value: Any, walk: Walk) -> Any:
        return value | {"state": walk.state(value["state"])}


class _AdkMemory(RecordLayout):
    """A memory of ADK's memory service. Its `about` has only what the program made, or the event that it follows."""

    label = "adk-memories"
    own_keys = True

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        match namespace[-1:], value:
            case (self.label,), {"v": 1, "said": dict(), "about": dict(), **rest}:
                return not rest
        return False

    def content(self, key: str, value: Any) -> Content:
        return Content(list(value["said"].values()))

    def redacted(self, key: str, value: Any, clean: Callable[[Any], Any]) -> Any:
        said = {name: clean(part) for name, part in value["said"].items()}
        return value | {"said": said} if said.get("id") == value["said"].get("id") else None  # The key is its hash.


class _Message(Conversation):
    """A message of a LangGraph thread."""

    label = "langgraph"

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        if namespace[-2:-1] != (self.label,) or not _MESSAGE_KEY.fullmatch(key):
            return False
        match value:
            case {"form": _, "message": dict(), **rest}:
                return rest.keys() <= {"rest"}
        return False

    def walked(self, key: str, value: Any, walk: Walk) -> Any:
        return walk.message_record(value)


class _Thread(Conversation):
    """Any other record of a LangGraph thread. A thread cannot do without one, so one that must go takes it whole."""

    label = "langgraph"
    opaque_reason = "a LangGraph thread is pickled or encrypted, so it could not be searched; delete the thread"

    def owns(self, namespace: Namespace, key: str, value: Any) -> bool:
        if namespace[-2:-1] != (self.label,):
            return False
        if key not in _NAMED_PLAINLY:
            return bool(_THREAD_KEY.fullmatch(key))
        match value:  # Below a tenant's namespace, an application may have records of these names.
            case {"format": _, "thread_id": _} | [int(), str()]:
                return True
        return len(namespace) == 2

    def walked(self, key: str, value: Any, walk: Walk) -> Any:
        return walk.thread_record(key.partition("/")[0], value)


MEMORY_FILE, SESSION, MESSAGE, THREAD = _MemoryFile(), _Session(), _Message(), _Thread()
_ADK_MEMORY = _AdkMemory()
_ADK = (_AdkState(_ADK_SESSIONS), _AdkState("adk"), _ADK_MEMORY)
_OURS = (MESSAGE, THREAD, MEMORY_FILE, SESSION, *_ADK)
