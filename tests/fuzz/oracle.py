"""What counts as a finding. Time and memory are libFuzzer's to watch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import unghost

# Seeds hold it where a user's value would be.
SECRET = "Alice Quill lives at Harbour Lane"


class Finding(Exception):
    pass


class Target(NamedTuple):
    """Both functions get a folder of their own, which lasts from one input to the next."""

    run: Callable[[bytes, Path], object]
    seeds: Callable[[Path], list[bytes]]
    mutate: Callable


def require(holds, promise):
    if not holds:
        raise Finding(promise)


def accepts(target, data, folder):
    """False if the input was refused as it should be. Any other exception is a finding, and passes through."""
    try:
        target.run(data, folder)
    except unghost.Error as error:
        require(SECRET.casefold() not in str(error).casefold(), "An error quotes no value.")
        return False
    return True
