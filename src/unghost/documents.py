"""Users' text in files: parsed with errors that never quote it, and written so that it stays text."""

import json
import re
from typing import Any

from unghost.errors import InvalidInput

# Also after a semicolon, where a spreadsheet in many a locale starts a new cell.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')

MAX_LINE = 64 << 20


class _Repeated(ValueError):
    pass


def parse(text: str | bytes, what: str, limit: int) -> Any:
    """One JSON document. As bytes it may be UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    if not isinstance(text, (str, bytes)):
        raise InvalidInput(f"{what} must be JSON text.")
    if len(text) > limit:
        raise InvalidInput(f"{what} is larger than {limit >> 20} MiB.")
    try:
        return _DECODER.decode((text if isinstance(text, str) else decode(text)).removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at {line}column {error.colno})"
    except _Repeated:
        problem = "names the same field twice"
    except UnicodeError:
        problem = "is not Unicode text; save it as UTF-8"
    except MemoryError:
        problem = "needs more memory than this process may have"
    except RecursionError:
        problem = "is nested too deeply"
    except ValueError:
        problem = "holds a number with too many digits"
    # Raised out here, because the error above holds the whole text and would be chained to this one.
    raise InvalidInput(f"{what} {problem}.")


def decode(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated field: a person reads the first one, and a parser the last."""
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise _Repeated
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def inert(cell: str) -> str:
    """For a CSV file: with a quote wherever a spreadsheet would see a formula."""
    return _FORMULA.sub(r"\1'", cell)
