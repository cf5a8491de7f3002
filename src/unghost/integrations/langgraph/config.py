"""What the checkpointer takes from a run's config."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.runnables import RunnableConfig

from unghost.errors import InvalidInput
from unghost.rules import names

Subjects = Callable[[RunnableConfig], Iterable[str | int | UUID | None] | None]


class Address(NamedTuple):
    thread_id: str
    ns: str
    checkpoint_id: str | None

    def config(self) -> RunnableConfig:
        fields = {"thread_id": self.thread_id, "checkpoint_ns": self.ns, "checkpoint_id": self.checkpoint_id}
        return {"configurable": fields}


def configurable(config: RunnableConfig | None) -> Mapping[str, Any]:
    found = (config.get("configurable") or {}) if isinstance(config, Mapping) else config or {}
    if not isinstance(found, Mapping):
        raise InvalidInput("A config must be a dict such as {'configurable': {'thread_id': '1'}}.")
    return found


def address(config: RunnableConfig) -> Address:
    fields = configurable(config)
    checkpoint_id = fields.get("checkpoint_id")
    return Address(
        identifier(fields.get("thread_id"), "thread_id"),
        identifier(fields.get("checkpoint_ns") or "", "checkpoint_ns"),
        identifier(checkpoint_id, "checkpoint_id") if checkpoint_id else None,
    )


def identifier(value: object, what: str) -> str:
    """Check an id and return it as text, which is how LangGraph itself passes on an int or a UUID."""
    if value is None:
        raise InvalidInput(f"The {what} is missing.")
    text = str(value)
    names.require_unicode(text, f"The {what}")
    return text


def identifiers(values: object, what: str) -> list[str]:
    # One id passed for a list would otherwise delete the threads named by its letters.
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InvalidInput(f"Pass a list of {what}s.")
    return list(dict.fromkeys(identifier(value, what) for value in values))


def subjects_of(config: RunnableConfig, subjects: Subjects | None) -> tuple[str, ...] | None:
    """Return the subjects that a config names, or None if it does not say.

    That is usual: a snapshot's config has no custom fields.
    """
    if subjects is None:
        return ()
    try:
        named = subjects(config)
        if named is None:
            return None
        if isinstance(named, bytes | Mapping) or not isinstance(named, Iterable):
            raise InvalidInput("The subjects function must return a list.")
        listed = [named] if isinstance(named, str) else list(named)
    except KeyError:
        return None
    known = [str(each) if type(each) is int or isinstance(each, UUID) else each for each in listed if each is not None]
    return None if listed and not known else names.subjects(known)
