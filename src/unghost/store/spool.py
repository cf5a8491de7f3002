"""Setting drafts aside, so that a slow or large source is read before the lock is taken."""

import os
import tempfile
from collections.abc import Iterator

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from unghost import disk
from unghost.store.drafts import Draft

_IN_MEMORY = 16 << 20
_decode = msgspec.msgpack.Decoder(list[Draft]).decode


class Spool:
    """What does not fit into memory goes to a file without a name, under a key that is never stored."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._cipher = AESGCM(os.urandom(32))
        self._sizes: list[int] = []

    def close(self) -> None:
        self._file.close()

    def add(self, batch: list[Draft]) -> None:
        sealed = self._cipher.encrypt(len(self._sizes).to_bytes(12), msgspec.msgpack.encode(batch), None)
        try:
            self._sizes.append(self._file.write(sealed))
            self._file.flush()
        except OSError as error:
            raise disk.failure(f"set the import aside in {tempfile.gettempdir()}", error) from None

    def __iter__(self) -> Iterator[Draft]:
        self._file.seek(0)
        for number, size in enumerate(self._sizes):
            yield from _decode(self._cipher.decrypt(number.to_bytes(12), self._file.read(size), None))
