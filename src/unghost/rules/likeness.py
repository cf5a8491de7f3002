"""When a stored value or field may be what a forget's filter meant, although it is not written the same."""

import re
from typing import Any

from unghost.rules.messages import leaves
from unghost.rules.unicode import normalize

_NUMBER = re.compile(r"[-+]?[0-9]{1,100}(\.[0-9]{1,100})?")


def blurred(value: Any) -> Any:
    """Take from each text its case and its spaces, and read it as a number or a truth value if it spells one."""
    if isinstance(value, list):
        return list(map(blurred, value))
    if isinstance(value, dict):
        return {plain_name(name): blurred(part) for name, part in value.items()}
    if not isinstance(value, str):
        return value
    text = _squeezed(value)
    if number := _NUMBER.fullmatch(text):
        return float(text) if number[1] else int(text)
    return {"true": True, "false": False}.get(text, text)


def contains(operand: Any, value: Any) -> bool:
    """Whether any text or number in a value has the operand as a part."""
    part = _squeezed(str(operand))
    return any(part in _squeezed(str(leaf)) for leaf in leaves(value) if leaf is not None)


def plain_name(name: str) -> str:
    """Spell a field's name so that `userId` and `user_id` are the same."""
    return name.casefold().replace("_", "").replace("-", "").replace(" ", "")


def with_plain_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain_name(name): with_plain_names(part) for name, part in value.items()}
    return list(map(with_plain_names, value)) if isinstance(value, list) else value


def _squeezed(text: str) -> str:
    return "".join((text if text.isascii() else normalize("NFKC", text)).casefold().split())
