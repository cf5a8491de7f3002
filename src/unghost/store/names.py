"""Keys, namespaces and subjects: checked and normalised before anything else sees them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from unghost.errors import InvalidInput
from unghost.keyring.slots import Kind
from unghost.rules.references import refuse_names_in

MAX_NAME_BYTES = 4096
MAX_LABELS = 100
MAX_SUBJECTS = 10_000

Namespace = tuple[str, ...]
NamespaceLike = str | Sequence[str] | None

_SURROGATE = re.compile("[\ud800-\udfff]")


def require_unicode(text: str, what: str) -> None:
    """Asked beforehand, because the error from `encode` would carry the text."""
    if not text.isascii() and _SURROGATE.search(text):
        raise InvalidInput(f"{what} is not valid Unicode text.")


def name(value: object, what: str) -> str:
    if type(value) is str and value.isascii() and 0 < len(value) <= MAX_NAME_BYTES:
        return value
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {type(value).__name__}.")
    if not value:
        raise InvalidInput(f"{what} must not be empty.")
    if len(value) <= 4 * MAX_NAME_BYTES:  # Composing shrinks text, but not by more than this.
        require_unicode(value, what)
        encoded = unicodedata.normalize("NFC", value).encode()
        if len(encoded) <= MAX_NAME_BYTES:
            return encoded.decode()  # Also turns a subclass of str into str.
    raise InvalidInput(f"{what} is longer than {MAX_NAME_BYTES:,} bytes.")


def optional_name(value: object, what: str) -> str | None:
    return None if value is None else name(value, what)


def namespace(value: object) -> Namespace:
    """`()` and `None` are the root. `""` is refused: it is usually a variable that was never set."""
    if value is None:
        return ()
    labels = value.split("/", MAX_LABELS) if isinstance(value, str) else value
    if not isinstance(labels, (list, tuple)):
        raise InvalidInput("A namespace must be text such as 'a/b', or a tuple of labels.")
    if len(labels) > MAX_LABELS:
        raise InvalidInput(f"A namespace has at most {MAX_LABELS} labels.")
    return tuple([name(label, "A namespace label") for label in labels])


def subjects(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    items = [value] if isinstance(value, str) else value
    if type(items) is not list and (isinstance(items, Mapping | bytes) or not isinstance(items, Iterable)):
        raise InvalidInput("The subjects must be a list of texts.")
    found: dict[str, None] = {}
    for item in items:
        found[name(item, "A subject")] = None
        require_few_subjects(len(found))
    return tuple(found)


def require_few_subjects(count: int) -> None:
    if count > MAX_SUBJECTS:
        raise InvalidInput(f"A record has at most {MAX_SUBJECTS:,} subjects.")


class Target(NamedTuple):
    """A record or namespace called `name` inside `parents`, or a subject."""

    kind: Kind
    parents: Namespace
    name: str


def key_target(key: object, within: object) -> Target:
    return Target(Kind.RECORD, namespace(within), name(key, "The key"))


def namespace_target(value: object) -> Target:
    labels = namespace(value)
    if not labels:
        raise InvalidInput("The namespace must not be empty: no call forgets everything at once.")
    return Target(Kind.NAMESPACE, labels[:-1], labels[-1])


def subject_target(subject: object) -> Target:
    return Target(Kind.SUBJECT, (), name(subject, "The subject"))


def checked_reference(reference: object, forgotten: Sequence[str], parents: Namespace) -> str | None:
    checked = optional_name(reference, "The reference")
    if checked:
        # A parent such as "7" or "v2" is in many an innocent ticket number, and names nobody.
        telling = [label for label in parents if not re.fullmatch(r"[a-z]?[0-9]{1,2}", label)]
        refuse_names_in(checked, [*forgotten, *telling])
    return checked
