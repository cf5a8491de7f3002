"""Calling into a foreign store without letting its errors, which may quote data, out."""

from collections.abc import Callable
from typing import Any, TypeVar

from unghost.errors import BackendError, Error

_T = TypeVar("_T")


def translated(doing: str, call: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
    try:
        return call(*arguments, **options)
    except Error:
        raise
    except Exception as error:  # noqa: BLE001
        kind = type(error).__name__
    raise BackendError(f"Cannot {doing}: the store raised {kind}.")  # Out here, so that nothing is chained.
