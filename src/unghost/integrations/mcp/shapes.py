"""The tools' arguments and answers. The docstrings and descriptions here are written for the model."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from unghost.rules.vocabulary import Signal, Status

MAX_QUERY = 10_000

Key = Annotated[str, Meta(description="The memory's name, such as 'home_timezone'. It compares exactly.")]
# Some model providers refuse a schema with no type, or an array without `items`.
Value = str | int | float | bool | dict[str, Any] | Annotated[list[Any], Meta(extra_json_schema={"items": {}})]


class Arguments(Struct, forbid_unknown_fields=True):
    # A model that passes a namespace must hear that it cannot, and a misspelt ttl must not keep a value for ever.
    pass


class WriteArguments(Arguments):
    key: Key
    value: Annotated[Value, Meta(description="Text, or any other JSON value but null.")]
    ttl: Annotated[str | None, Meta(description="How long to keep it, such as '90m', '12h' or '30d'.")] = None


class KeyArguments(Arguments):
    key: Key


class MentionsArguments(Arguments):
    texts: Annotated[
        list[Annotated[str, Meta(max_length=1000)]],
        Meta(min_length=1, max_length=20, description="Each way in which it may be written."),
    ]


class SearchArguments(Arguments):
    query: Annotated[str, Meta(min_length=1, max_length=MAX_QUERY, description="A few words, or a question.")]


class ListArguments(Arguments):
    cursor: Annotated[str | None, Meta(description="The next_cursor of the page before.")] = None


class StatusArguments(Arguments):
    receipt_id: Annotated[str, Meta(max_length=100, description="From an answer of a forget.")]


class Written(Struct):
    key: str
    stored: bool


class Found(Struct):
    key: str
    found: bool
    value: Any
    expires_at: str | None


class Item(Struct):
    key: str
    value: Any
    truncated: Annotated[bool, Meta(description="The value is only the start of its text. memory_read has it all.")]
    expires_at: str | None


class Matches(Struct):
    items: list[Item]
    more: Annotated[bool, Meta(description="Further memories match, less well.")]


class Page(Struct):
    items: list[Item]
    more: Annotated[bool, Meta(description="This is not the last page.")]
    next_cursor: str | None


class Outcome(Struct):
    status: Annotated[Status, Meta(description="Only 'erased' means that the data was destroyed.")]
    complete: bool
    summary: Annotated[str, Meta(description="The sentence that you may repeat to the user.")]
    guidance: Annotated[str, Meta(description="For you, not for the user.")]
    signals: Annotated[tuple[Signal, ...], Meta(description="What stands in the way. The operator takes these steps.")]
    receipt_id: str


class MentionsOutcome(Outcome):
    count: Annotated[int, Meta(description="How many memories were changed or forgotten.")]
    near_misses: Annotated[int, Meta(description="How many still hold something similar. Search for those.")]


def schema(shape: type) -> dict[str, Any]:
    """Without references, which not every client follows."""
    (top,), known = msgspec.json.schema_components([shape], ref_template="{name}")

    def inlined(part: Any) -> Any:
        if isinstance(part, list):
            return [inlined(each) for each in part]
        if not isinstance(part, dict):
            return part
        whole = known[part["$ref"]] | part if "$ref" in part else part
        return {name: inlined(each) for name, each in whole.items() if name not in ("$ref", "title")}

    return dict(inlined(top))
