"""Keys, namespaces, subjects and references: checked and normalised before anything else sees them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from unghost.errors import InvalidInput
from unghost.rules.unicode import UNSPACED

MAX_NAME_BYTES = 4096
MAX_LABELS = 100
MAX_SUBJECTS = 10_000

Namespace = tuple[str, ...]
NamespaceLike = str | Sequence[str] | None

_STRUCK_THROUGH = str.maketrans("øłđħı", "oldhi")  # Unicode does not take these apart.
_SURROGATE = re.compile("[\ud800-\udfff]")

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")  # Without spaces, each character counts as a word.


def require_unicode(text: str, what: str) -> None:
    """Refuse text with a lone surrogate beforehand, because the error from `encode` would carry the text."""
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
    """Check a namespace. `()` and `None` are the root; `""` is refused, as it is usually a variable never set."""
    if value is None:
        return ()
    labels = value.split("/", MAX_LABELS) if isinstance(value, str) else value
    if not isinstance(labels, (list, tuple)):
        raise InvalidInput("A namespace must be text such as 'a/b', or a tuple of labels.")
    if len(labels) > MAX_LABELS:
        raise InvalidInput(f"A namespace has at most {MAX_LABELS} labels.")
    return tuple([name(label, "A namespace label") for label in labels])


def forgettable(value: object) -> Namespace:
    """Check a namespace that is to be forgotten, which the root cannot be."""
    if not (labels := namespace(value)):
        raise InvalidInput("The namespace must not be empty: no call forgets everything at once.")
    return labels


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


# Names that a person would take for the same. They stay different names, and a forget only warns of them.


def plain_spelling(text: str) -> str:
    """Return a name without capitals, accents, spaces and invisible characters."""
    if text.isascii():
        return "".join(text.lower().split())
    parts = unicodedata.normalize("NFKD", text).casefold().translate(_STRUCK_THROUGH)
    return "".join(char for char in parts if not char.isspace() and unicodedata.category(char) not in ("Mn", "Cf"))


def usual_spellings(text: str) -> set[str]:
    """Return the spellings of a name that can be guessed from it: with and without accents, in each usual case."""
    bases = {plain_spelling(text), " ".join(text.split()), " ".join(map(plain_spelling, text.split()))}
    return {case(base) for base in bases for case in (str, str.lower, str.upper, str.capitalize, str.title)}


# A caller's reference goes into the receipt, so it must not name what was forgotten.


def checked_reference(reference: object, forgotten: Sequence[str], parents: Namespace) -> str | None:
    checked = optional_name(reference, "The reference")
    if checked:
        # A parent such as "7" or "v2" is in many an innocent ticket number, and names nobody.
        telling = [label for label in parents if not re.fullmatch(r"[a-z]?[0-9]{1,2}", label)]
        refuse_names_in(checked, [*forgotten, *telling])
    return checked


def refuse_names_in(
    text: str, names: Iterable[str], what: str = "The reference", advice: str = "Use a ticket number instead."
) -> None:
    if any(contains(text, name) for name in names):
        raise InvalidInput(f"{what} contains a name from this forget, and the receipt would keep it. {advice}")


def contains(text: str, name: str) -> bool:
    """Whether a text has a name's words, whole and in their order."""
    text, name = (unicodedata.normalize("NFKC", each).casefold() for each in (text, name))
    words = _WORD.findall(name)
    if not words:
        return bool(name.strip()) and name in text
    return f" {' '.join(words)} " in f" {' '.join(_WORD.findall(text))} "
