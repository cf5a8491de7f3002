"""Reaching the stores of a stores file. One that is down keeps nobody from the others."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput, MissingExtra
from unghost.guard.client import BackendClient
from unghost.guard.protocol import Missing, UnknownField
from unghost.guard.workflow import Workflow
from unghost.inventory.file import Listed


class Reached(NamedTuple):
    workflow: Workflow
    down: dict[str, str]  # By the entry's name: why it has no client.


@contextmanager
def reached(workflow: Workflow, listed: Sequence[Listed], *, strict: bool) -> Iterator[Reached]:
    """Give the workflow a client for each store that answers. If `strict`, a mistake in an entry is an error."""
    down: dict[str, str] = {}
    with ExitStack() as stack:
        stack.callback(workflow.store.port.key_locks.close)
        for each in listed:
            try:
                _add(workflow, each, stack)
            except BackendError as error:
                down[each.entry.name] = str(error)
            except (InvalidInput, MissingExtra) as error:
                if strict and not isinstance(error, Missing):
                    raise
                down[each.entry.name] = str(error)
        for client in workflow.clients:
            client.siblings = [other for other in workflow.clients if other is not client]
            for other in client.siblings:
                with suppress(BackendError):  # Its own calls will fail too.
                    client.meet(other)
        yield Reached(workflow, down)


def _add(workflow: Workflow, listed: Listed, stack: ExitStack) -> None:
    entry = listed.entry
    if not all(folder.exists() for folder in entry.backups or ()):  # The home would wait for it from then on.
        raise InvalidInput(f"{listed.at('backups')}: A folder of backups does not exist.")
    try:
        backend = connect(listed.url)
        if callable(close := getattr(backend, "close", None)):
            stack.callback(close)
        client = BackendClient(backend, backups=entry.backups, entry=entry)
        for part, is_used in (("keys_of", entry.by_subject), ("keys", entry.keys or entry.namespaces)):
            if is_used and not client.has(part):
                raise InvalidInput(f"This back end cannot list records that way: it has no '{part}'.")
        workflow.add(client)
    except (InvalidInput, MissingExtra) as error:
        setting = "field" if entry.field and isinstance(error, UnknownField) else "url"
        raise type(error)(f"{listed.at(setting)}: {error}") from None
