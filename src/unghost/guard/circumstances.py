"""What lies around the records that a guarded forget matched, for its cautions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from unghost.errors import BackendError, InvalidInput
from unghost.guard.client import BackendClient
from unghost.guard.names import is_in_use
from unghost.guard.protocol import Named, Namespace
from unghost.guard.requests import Request
from unghost.rules.names import plain_spelling
from unghost.rules.verdict import Circumstances
from unghost.store.guard_port import GuardPort


def survey(port: GuardPort, clients: Sequence[BackendClient], request: Request) -> Circumstances:
    """Count what a request would leave out, or take from others. It must run before the forget."""
    namesakes, shared, similar = 0, 0, set[object]()
    for client in clients:
        with suppress(BackendError, InvalidInput):  # The forget itself reports a store that cannot be listed.
            if request.subject and client.has("subjects"):
                for subjects in map(set, client.lazily("subjects")):
                    shared += request.subject in subjects and len(subjects) > 1
                    similar.update(_like(request.subject, subjects))
            elif request.namespace and not request.keys:
                namesakes += is_in_use(client, Named(request.namespace[-1], request.namespace[:-1], ""))
                similar.update(_like(request.namespace[-1], _siblings(client, request.namespace)))
    in_home = _in_home(port, request)
    return Circumstances(namesakes=namesakes, similar_names=len(similar), shared=shared, in_home=in_home)


def labels(clients: Sequence[BackendClient]) -> dict[str, str]:
    """Return what a caution calls each store, by its identity. Two of one kind are told apart by their order."""
    uses = Counter(client.name for client in clients)
    return {
        client.identity: client.name if uses[client.name] == 1 else f"{client.name} (back end {number})"
        for number, client in enumerate(clients, 1)
    }


def _like(name: str, others: Iterable[str]) -> set[str]:
    plain = plain_spelling(name)
    return {other for other in others if other != name and plain_spelling(other) == plain}


def _siblings(client: BackendClient, namespace: Namespace) -> set[str]:
    parent = namespace[:-1]
    listed = (labels for labels, _ in client.names("keys", parent))
    return {labels[len(parent)] for labels in listed if len(labels) > len(parent) and labels[: len(parent)] == parent}


def _in_home(port: GuardPort, request: Request) -> int:
    """Count the home's own records that the same request would match, such as those that an import copied."""
    with suppress(InvalidInput):  # A name that a home cannot hold names nothing in it.
        return port.read(lambda home: home.count_records(request.namespace, request.keys, request.subject))
    return 0
