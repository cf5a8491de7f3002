"""Subjects in a store whose URL names the field that says whose a record is."""

import re
from typing import Any


def subjects(field: Any) -> list[Any]:
    """List the subjects in a field.

    An integer is named by its digits, and any other type stays as it is, for the import to refuse.
    """
    owners = field if isinstance(field, list) else [field]
    return [str(owner) if type(owner) is int else owner for owner in owners if owner not in (None, "")]


def integer(name: str, bits: int, *, signed: bool) -> int | None:
    """Return the integer that these digits name, if a field of this width can hold it."""
    if not re.fullmatch("0|-?[1-9][0-9]{0,19}", name):
        return None
    lowest = -(2 ** (bits - 1)) if signed else 0
    return int(name) if lowest <= int(name) < lowest + 2**bits else None
