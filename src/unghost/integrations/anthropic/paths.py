"""A path from the model, as the names below /memories. No error repeats it."""

import re
import unicodedata

from unghost.errors import InvalidInput

ROOT = "/memories"
MAX_DEPTH = 32
MAX_NAME_BYTES = 255
MAX_LENGTH = 16_384

Path = tuple[str, ...]

# Line breaks and tabs would forge rows of a listing, and a backslash may be meant as a separator.
_FORBIDDEN = re.compile("[\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def parse(text: str) -> Path:
    """The root is `()`. Names are composed as the store composes them, so that equal paths compare equal."""
    if len(text) > MAX_LENGTH:
        raise InvalidInput(f"A path has at most {MAX_LENGTH:,} characters.")
    if not f"{text}/".startswith(f"{ROOT}/"):
        raise InvalidInput(f"The path must be {ROOT}, or start with {ROOT}/.")
    if _FORBIDDEN.search(text):
        raise InvalidInput("A path must not hold a backslash, a control character or invalid Unicode.")
    names = unicodedata.normalize("NFC", text).split("/")[2:]
    if ".." in names:
        raise InvalidInput("A path must not hold '..'.")
    return within_limits(tuple(name for name in names if name not in ("", ".")))


def within_limits(path: Path) -> Path:
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"A path has at most {MAX_DEPTH} names below {ROOT}.")
    if any(len(name.encode()) > MAX_NAME_BYTES for name in path):
        raise InvalidInput(f"A name in a path has at most {MAX_NAME_BYTES} bytes.")
    return path


def show(path: Path) -> str:
    return "/".join((ROOT, *path))
