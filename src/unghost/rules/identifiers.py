"""How much a text says about whose it is."""

import re

TELLING = 24  # Characters. Time zones, plans and greetings are shorter.

_ADDRESS = re.compile(r"[^\s@]{1,64}@[^\s@]{1,200}\.[^\W\d_]{2,}")
_PEOPLE = "user|customer|owner|author|sender|recipient|member|person|patient|creator|created_?by|referr(?:er|ed_?by)"
_OF_A_PERSON = re.compile(rf"(?:.*[_. ])?(?:{_PEOPLE})(?:[_. ]?(?:id|uuid))?|uid", re.IGNORECASE)
_UUID = re.compile(r"[0-9a-f]{8}(-?)(?:[0-9a-f]{4}\1){3}[0-9a-f]{12}", re.IGNORECASE)
_PHONE = re.compile(r"(?=.*[-+ (])\+?(?:[-() ]{0,2}\d){9,15}")


def is_identifying(text: str) -> bool:
    """Whether it is an email address or a phone number, which hardly anybody has by chance."""
    return len(text) < 300 and bool(_ADDRESS.fullmatch(text) or _PHONE.fullmatch(text))


def is_slight(text: str) -> bool:
    """Whether any store would have this id by chance, as a count or a word."""
    return len(text) < (8 if text.isdigit() else 5)


def names_a_person(field: str) -> bool:
    """Whether a column or a field is called as those are that hold a person's id, such as `user_id` or `author`."""
    return len(field) < 100 and bool(_OF_A_PERSON.fullmatch(field))


def follows_a_person(name: str, person: str) -> bool:
    """Whether a key has this id after a word such as `user`, which makes it an id however short it is."""
    return bool(re.search(rf"(?i:{_PEOPLE})(?i:s|_?id)?[\W_]?{re.escape(person)}(?![^\W_])", name))


def as_uuid(text: str) -> str | None:
    """Return the digits of a UUID, which is the same one in capitals or without its hyphens."""
    return text.replace("-", "").lower() if _UUID.fullmatch(text) else None
