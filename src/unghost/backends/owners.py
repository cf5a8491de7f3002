"""Subjects in a store whose URL names the field that says whose a record is."""

from typing import Any


def subjects(field: Any) -> list[Any]:
    """An integer is named by its digits. Any other type stays as it is, for the import to refuse."""
    owners = field if isinstance(field, list) else [field]
    return [str(owner) if type(owner) is int else owner for owner in owners if owner not in (None, "")]
