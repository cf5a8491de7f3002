"""A chat message as LangChain and the models' APIs write it: who spoke, what was said, and the frame around that.

Whatever is not known to be metadata, by its name and by its shape, counts as said.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

MARKER = "[redacted]"
ATTACHMENT = "[attachment]"
EDITED_CALLS = "edited_calls"  # In the `response_metadata` of a message whose tool calls a forget has changed.
FIND = "memory_find"
OUR_TOOLS = (FIND, "memory_forget_found", "memory_forget_mentions")  # Their arguments repeat the fact.
COPIES = ('{"candidates":', '{"memories":')  # How the results begin in which our tools repeat what is stored.

_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "ai": "assistant", "chat": "user"}
_ROLES |= {"system": "system", "developer": "system", "tool": "tool", "function": "tool"}
_CALLS = frozenset(["tool_calls", "invalid_tool_calls", "tool_call_chunks"])
_PARTS = _CALLS | {"content", "summary"}
_ARGUMENTS = frozenset(["args", "arguments", "input"])
_SAID = _ARGUMENTS | {"text", "output", "artifact", "additional_kwargs", "annotations"}
_SEALED = frozenset(["signature", "encrypted_content"])  # The provider can read the model's reasoning from these.
_NOTES = frozenset(["response_metadata", "provider_data", "additional_kwargs"])
_ABOUT = _SEALED | frozenset(
    """type role status id call_id tool_call_id tool_use_id index mime_type model
    response_metadata usage_metadata provider_data chunk_position""".split()  # noqa: SIM905
)
_PAIRED = frozenset(["tool_use", "tool_result", "tool_call", "function_call"])  # Blocks that another message answers.
_ENCODED = re.compile(r"(?:data:[^,]{0,100},)?[-\w+/=\r\n]{256,}", re.ASCII)


def is_role(name: object) -> bool:
    return isinstance(name, str) and name.removesuffix("MessageChunk").lower() in _ROLES


def is_message(item: object) -> bool:
    return isinstance(item, dict) and "content" in item and (is_role(item.get("role")) or is_role(item.get("type")))


def role_of(item: Any) -> str:
    """Return `user`, `assistant`, `system` or `tool`. A session's tool calls and reasoning are the assistant's."""
    fields = item if isinstance(item, dict) else {}
    if _is_a_summary(fields):
        return "system"
    for name in filter(is_role, (fields.get("role"), fields.get("type"))):
        return _ROLES[str(name).removesuffix("MessageChunk").lower()]
    return "tool" if str(fields.get("type")).endswith("_output") else "assistant" if "type" in fields else "user"


def _is_a_summary(item: dict[Any, Any]) -> bool:
    """Whether a message is LangChain's summary of earlier turns, which it gives to the model as one of the user's."""
    return bool(item.get("additional_kwargs") == {"lc_source": "summarization"})


def is_prose(value: Any) -> bool:
    """Whether it is a text of three words or more. A shorter one may be a label that a program compares."""
    return isinstance(value, str) and len(value.split(maxsplit=3)) >= 3


def asides(item: Any) -> list[str]:
    """Return the prose in a message's metadata, where some providers put the model's reasoning."""
    return list(filter(is_prose, leaves(item.get("response_metadata")))) if isinstance(item, dict) else []


def message_with(item: Any, said: Callable[[Any], Any], about: list[Any]) -> Any:
    """Return a message with `said` applied to all that somebody may have said. Its metadata is added to `about`."""
    if isinstance(item, list):
        changed = [(each, message_with(each, said, about)) for each in item]
        return [new for old, new in changed if new == old or not _is_signed(old)]  # No API takes an edited one.
    if not (isinstance(item, dict) and item.keys() & {"type", "role"}):
        return said(item)
    fields: dict[str, Any] = {}
    for name, part in item.items():
        if _is_metadata(item, name):
            about.append(fields.setdefault(name, part))
        elif name in _PARTS:
            fields[name] = message_with(part, said, about)
        elif name in _SAID or name == "name":
            fields[name] = said(part)
        else:
            fields |= said({name: part})
    return fields if fields == item else {name: part for name, part in fields.items() if name not in _SEALED}


def _is_signed(block: Any) -> bool:
    return isinstance(block, dict) and bool(block.get("signature"))


def _is_metadata(item: dict[Any, Any], name: Any) -> bool:
    """Whether a message's field is metadata. The name of a person is content, and that of a tool or an agent is not."""
    if name == "name":
        return item.get("type", "message") not in ("human", "chat", "message") and item.get("role") != "user"
    return name in _ABOUT or (name == "additional_kwargs" and _is_a_summary(item))


def text_of(item: Any) -> str:
    """Return what a message says, for a person to read. An image or a file is only marked as there."""
    parts: list[Any] = []

    def noted(part: Any) -> Any:
        parts.append(part)
        return part

    message_with(item, noted, [])
    lines = (rendered(part) for part in parts if any(each not in (None, "", False) for each in leaves(part)))
    return "\n".join(dict.fromkeys([*lines, *asides(item)]))


def rendered(value: Any) -> str:
    """Return a text as it is, and any other value as JSON."""
    shown = _without_attachments(value)
    return shown if isinstance(shown, str) else msgspec.json.encode(shown, enc_hook=str).decode()


def _without_attachments(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _without_attachments(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_attachments, value))
    return ATTACHMENT if isinstance(value, bytes) or (isinstance(value, str) and is_encoded(value)) else value


def is_encoded(text: str) -> bool:
    return bool(_ENCODED.fullmatch(text))


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [value]


def is_copy(item: Any) -> bool:
    """Whether it is a result in which one of our tools repeats what is stored elsewhere."""
    return role_of(item) == "tool" and any(isinstance(each, str) and each.startswith(COPIES) for each in leaves(item))


def calls_in(item: Any) -> list[tuple[Any, Any]]:
    """List the tools that a message calls, each with its arguments."""
    if not isinstance(item, dict):
        return []
    listed = [call for name in _CALLS if isinstance(item.get(name), list) for call in item[name]]
    calls = [item] if str(item.get("type")).endswith("_call") else [each for each in listed if isinstance(each, dict)]
    inner = [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]
    return [(call.get("name"), _decoded(call.get("args", call.get("arguments")))) for call in inner]


def with_edits_noted(old: Any, new: Any) -> Any:
    """Flag one of LangChain's messages whose tool calls no longer have the arguments that they were made with."""
    if new is old or not (isinstance(old, dict) and isinstance(noted := old.get("response_metadata"), dict)):
        return new
    if EDITED_CALLS in noted or calls_in(new) != calls_in(old):
        return new | {"response_metadata": new["response_metadata"] | {EDITED_CALLS: True}}
    return new


def _decoded(arguments: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return msgspec.json.decode(arguments)
    return arguments


def emptied(item: Any, marker: str = MARKER) -> Any:
    """Return a message that says nothing. It keeps its role and its ids, so a tool call and its result stay a pair."""
    if not isinstance(item, dict):
        return _marked(item, marker)
    fields: dict[Any, Any] = {}
    for name, part in item.items():
        if name in _NOTES:
            fields[name] = {}
        elif _is_metadata(item, name) and name not in _SEALED:
            fields[name] = part
        elif name == "content" and isinstance(part, list):
            fields[name] = _emptied_blocks(part, marker)
        elif name in _CALLS and isinstance(part, list):
            fields[name] = [emptied({"type": "tool_call"} | call, marker) for call in part if isinstance(call, dict)]
        elif name == "function" and isinstance(part, dict):
            fields[name] = {"name": part.get("name"), "arguments": "{}"}
        elif name in _ARGUMENTS:
            fields[name] = "{}" if isinstance(part, str) else {}
        elif name in ("output", "content") and _is_data(part):
            fields[name] = marker
        elif part is None or name not in _SEALED | {"name", "artifact"}:
            fields[name] = _marked(part, marker)
    return fields


def _is_data(part: Any) -> bool:
    """Whether a part is somebody's list or object, in which even a field's name or a flag may say something."""
    return isinstance(part, list) or (isinstance(part, dict) and bool(part) and "type" not in part)


def _emptied_blocks(blocks: list[Any], marker: str) -> Any:
    typed = [block for block in blocks if isinstance(block, dict)]
    kept = [block for block in typed if "text" in block][:1] + [each for each in typed if each.get("type") in _PAIRED]
    return [emptied(block, marker) for block in kept] or (marker if blocks else [])


def _marked(value: Any, marker: str) -> Any:
    if isinstance(value, dict):
        return {name: part if name == "type" else _marked(part, marker) for name, part in value.items()}
    if isinstance(value, list):
        return []
    return value if value is None or value == "" or isinstance(value, bool) else marker
