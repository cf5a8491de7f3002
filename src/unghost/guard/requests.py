"""A guarded forget's arguments, checked. Names stay as they were given: a foreign store does not normalise them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from unghost.errors import InvalidInput
from unghost.guard.client import BackendClient
from unghost.guard.protocol import Name, Namespace
from unghost.ledger.chain import Operation
from unghost.rules import names
from unghost.rules.names import checked_reference


@dataclass(frozen=True)
class Request:
    operation: Operation
    namespace: Namespace = ()
    keys: tuple[str, ...] = ()
    subject: str = ""
    reference: str | None = None
    token: str | None = None

    @property
    def target(self) -> str:
        """Recognises the same namespace or subject when it is asked for again."""
        return "" if self.keys else json.dumps([self.namespace, self.subject])


def for_keys(keys: object, namespace: object, operation: Operation = Operation.FORGET_KEY) -> Request:
    listed = [] if isinstance(keys, str | bytes | Mapping) or not isinstance(keys, Iterable) else list(keys)
    if not listed:
        raise InvalidInput("The keys must be a list with at least one key.")
    return Request(operation, _labels(namespace), tuple(exact(key, "The key") for key in listed))


def for_namespace(namespace: object) -> Request:
    names.forgettable(namespace)
    return Request(Operation.FORGET_NAMESPACE, _labels(namespace))


def for_subject(subject: object) -> Request:
    return Request(Operation.FORGET_SUBJECT, subject=exact(subject, "The subject"))


def name_in(client: BackendClient, key: object, namespace: object) -> Name:
    """Check a key and its namespace, and return them as this back end spells them."""
    request = for_keys([key], namespace)
    return client.name_of(request.keys[0], request.namespace)


def signed_as(request: Request, reference: object, token: object) -> Request:
    forgotten = request.keys or ((request.subject,) if request.subject else request.namespace[-1:])
    return replace(
        request,
        reference=checked_reference(reference, forgotten, request.namespace),
        token=names.optional_name(token, "The idempotency token"),
    )


def exact(name: object, what: str) -> str:
    names.name(name, what)
    return str.__str__(name)


def _labels(namespace: object) -> Namespace:
    names.namespace(namespace)
    given = namespace.split("/") if isinstance(namespace, str) else namespace
    return tuple(exact(label, "A namespace label") for label in given) if isinstance(given, list | tuple) else ()
