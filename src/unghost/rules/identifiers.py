"""How much a text says about whose it is."""

import re

TELLING = 24  # Characters. Time zones, plans and greetings are shorter.

_ADDRESS = re.compile(r"[^\s@]{1,64}@[^\s@]{1,200}\.[^\W\d_]{2,}")
_PHONE = re.compile(r"(?=.*[-+ (])\+?(?:[-() ]{0,2}\d){9,15}")


def is_identifying(text: str) -> bool:
    """Whether it is an email address or a phone number, which hardly anybody has by chance."""
    return len(text) < 300 and bool(_ADDRESS.fullmatch(text) or _PHONE.fullmatch(text))


def is_slight(text: str) -> bool:
    """Whether any store would have this id by chance, as a count or a word."""
    return len(text) < (8 if text.isdigit() else 5)
