"""An ADK event as a record's value, in which a forget can tell what was said from the frame around it.

The parts become items in the shape that `rules.messages` reads. A field that is not known to be the program's counts
as said. A forget may leave any of that in a shape that ADK refuses, and it is then left out when the event is read.
"""

from base64 import urlsafe_b64decode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from google.adk.events import Event, EventActions
from google.adk.sessions import State
from google.genai import types
from pydantic import BaseModel, ValidationError

from unghost import Record
from unghost.integrations.adk.places import VERSION, value_of
from unghost.rules.messages import MARKER

PREFIXES = {"app": State.APP_PREFIX, "user": State.USER_PREFIX, "session": ""}

Edits = tuple[int, int]  # How many of a session's numbers have no event, and how often the others were redacted.
UNEDITED = (0, 0)

_Fields = dict[str, Any]
_ACTIONS = "actions."
_ABOUT = frozenset(
    """id invocation_id author branch isolation_scope node_info long_running_tool_ids model_version finish_reason
    turn_complete_reason usage_metadata cache_metadata interaction_id actions.transfer_to_agent
    actions.rewind_before_invocation_id""".split()  # noqa: SIM905
)
# For each kind of part that is an item by itself: the item's type, ADK's field, and the item's.
_PAIRED = {
    "function_call": ("function_call", "args", "arguments"),
    "function_response": ("function_call_output", "response", "output"),
}


def as_json(model: BaseModel) -> _Fields:
    fields: _Fields = msgspec.json.decode(model.model_dump_json(exclude_none=True))
    return fields


def by_scope(state: Mapping[str, Any]) -> dict[str, _Fields]:
    """Sort values by their keys' prefixes, as JSON and without the prefixes. Temporary ones are left out."""
    kept = {key: value for key, value in state.items() if not key.startswith(State.TEMP_PREFIX)}
    scopes: dict[str, _Fields] = {}
    for key, value in as_json(EventActions(state_delta=kept))["state_delta"].items():
        scope = next(scope for scope, prefix in PREFIXES.items() if key.startswith(prefix))
        scopes.setdefault(scope, {})[key.removeprefix(PREFIXES[scope])] = value
    return scopes


def merged(scopes: Mapping[str, _Fields]) -> _Fields:
    return {PREFIXES[scope] + key: value for scope, values in scopes.items() for key, value in values.items()}


def packed(event: Event, edits: Edits) -> _Fields:
    """Return the value that stands for an event, whose run read the session after these edits."""
    fields = as_json(event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": {}})}))
    fields |= {_ACTIONS + name: part for name, part in fields.pop("actions").items() if part != {}}
    about, items = {}, []
    if (content := fields.pop("content", None)) is not None:
        items = _items(content.pop("parts", []), "user" if content.get("role") == "user" else "assistant")
        about["content"] = content
    elif summary := fields.pop(_ACTIONS + "compaction", None):
        items = _items(summary["compacted_content"].pop("parts", []), "system")
        about[_ACTIONS + "compaction"] = summary
    about |= {name: part for name, part in fields.items() if name in _ABOUT or _is_a_setting(name, part)}
    more = {name: part for name, part in fields.items() if name not in about}
    about |= {"edits": edits} if event.interaction_id and edits != UNEDITED else {}
    return {"v": VERSION, "item": items, "state": by_scope(event.actions.state_delta), "more": more, "about": about}


def _is_a_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float) and name not in ("output", _ACTIONS + "set_model_response")


def _items(parts: list[_Fields], role: str) -> list[_Fields]:
    """Make an item of each call and each response, and one message of each series of other parts."""
    items: list[_Fields] = []
    for part in parts:
        if kind := next((kind for kind in _PAIRED if kind in part), None):
            items.append(_with_rest(_paired(kind, part), part))
            continue
        if not items or "content" not in items[-1]:
            items.append({"type": "message", "role": role, "content": []})
        items[-1]["content"].append(_with_rest(_block(part), part))
    return items


def _block(part: _Fields) -> _Fields:
    """Take the text out of a part. A file that is UTF-8 is kept as text too, or no forget could search it."""
    if "text" in part:
        return {"type": "thought" if part.get("thought") and part.pop("thought") else "text", "text": part.pop("text")}
    text = _file_text(part)
    return {"type": "part"} if text is None else {"type": "file", "text": text}


def _file_text(part: _Fields) -> str | None:
    """Take a text file's content out of a part."""
    with suppress(KeyError, ValueError):
        if "\0" not in (text := urlsafe_b64decode(part["inline_data"]["data"]).decode()):
            del part["inline_data"]["data"]
            return text
    return None


def _with_file(part: Any) -> Any:
    """Put the text of a response's file back."""
    match part:
        case {"text": text, "inline_data": dict(blob)}:
            return {"inline_data": blob | {"data": str(text).encode()}}
    return part


def _paired(kind: str, part: _Fields) -> _Fields:
    """Take a call or a response out of a part. Its data is one text, so that emptying it leaves no field's name."""
    (item_type, theirs, ours), inner = _PAIRED[kind], part.pop(kind)
    item = {"type": item_type, "call_id": inner.pop("id", None), "name": inner.pop("name", None)}
    if theirs in inner:
        item[ours] = msgspec.json.encode(inner.pop(theirs)).decode()
    for each in inner.get("parts", ()):
        each.update({} if (text := _file_text(each)) is None else {"text": text})
    part.update({kind: inner} if inner else {})
    return item


def _with_rest(item: _Fields, part: _Fields) -> _Fields:
    if "thought_signature" in part:
        item["signature"] = part.pop("thought_signature")
    return item | ({"input": part} if part else {})


def stored(record: Record) -> _Fields:
    return value_of(record, "item", "state", "more", "about")


def unpacked(record: Record, edits: Edits = UNEDITED) -> Event:
    """Return the event that a record holds, in a session that has had these edits.

    With an `interaction_id`, ADK has the model go on from the provider's own copy of the conversation. That copy has
    what was forgotten since, so the id is then left out.
    """
    value = stored(record)
    fields = value["about"] | {name: part for name, part in value["more"].items() if _is_valid(name, part)}
    if tuple(fields.pop("edits", UNEDITED)) != edits:
        fields.pop("interaction_id", None)
    event = _event(fields | {_ACTIONS + "state_delta": merged(value["state"])})
    parts = [part for item in value["item"] for part in _parts(item)]
    content = event.content or (event.actions.compaction and event.actions.compaction.compacted_content)
    if content and parts:
        content.parts = parts
    return event


def _event(fields: _Fields) -> Event:
    actions = {name.removeprefix(_ACTIONS): part for name, part in fields.items() if name.startswith(_ACTIONS)}
    own = {name: part for name, part in fields.items() if not name.startswith(_ACTIONS)}
    return Event.model_validate_json(msgspec.json.encode(own | {"actions": actions}))


def _is_valid(name: str, part: Any) -> bool:
    with suppress(ValidationError):
        return bool(_event({name: part}))
    return False


def _parts(item: _Fields) -> list[types.Part]:
    if "content" not in item:
        return [_part(item)]
    blocks = item["content"] if isinstance(item["content"], list) else []
    return list(map(_part, blocks)) or [types.Part(text=MARKER)]


def _part(item: _Fields) -> types.Part:
    core: _Fields = {"text": item["text"]} if "text" in item else {}
    core |= {"thought": True} if item["type"] == "thought" and item.get("text") != MARKER else {}
    core |= {"thought_signature": item["signature"]} if "signature" in item else {}
    rest = item["input"] if isinstance(item.get("input"), dict) else {}
    if item["type"] == "file" and isinstance(rest.get("inline_data"), dict):
        rest = rest | {"inline_data": rest["inline_data"] | {"data": core.pop("text", MARKER).encode()}}
    for kind, (item_type, theirs, ours) in _PAIRED.items():
        if item["type"] == item_type:
            core[kind] = {"id": item["call_id"], "name": item["name"]}
            core[kind] |= {theirs: _data(item[ours], kind)} if ours in item else {}
    both = {name: rest[name] | core[name] for name in _PAIRED if name in core and isinstance(rest.get(name), dict)}
    for each in both.values():
        each.update({"parts": list(map(_with_file, each["parts"]))} if isinstance(each.get("parts"), list) else {})
    for fields in filter(None, (rest | core | both, core)):
        with suppress(ValidationError):
            return types.Part.model_validate_json(msgspec.json.encode(fields))
    return types.Part(text=MARKER)


def _data(text: str, kind: str) -> _Fields:
    with suppress(ValueError):
        if isinstance(data := msgspec.json.decode(text), dict):
            return data
    return {} if kind == "function_call" else {"result": text}
