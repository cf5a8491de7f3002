"""Making checksums right again after a mutation. The scanner checks none of SQLite's, PostgreSQL's or Redis's."""

import re
import struct
import zlib
from contextlib import suppress

from unghost.keyring import file, slots


def tar(data):
    blocks = [data[at : at + 512] for at in range(0, len(data), 512)]
    return b"".join(_tar_header(block) if block[257:262] == b"ustar" else block for block in blocks)


def _tar_header(block):
    return block[:148] + b"%06o\0 " % sum(block[:148] + b" " * 8 + block[156:]) + block[156:]


def zip_members(data):
    """Of those that are stored or deflated. A reader goes by the central directory's checksum."""
    repaired = bytearray(data)
    for entry in re.finditer(b"PK\x01\x02", data):
        with suppress(struct.error, zlib.error):
            method, size, local = struct.unpack_from("<10xH8xI18xI", data, entry.start())
            content = data[local + 30 + sum(struct.unpack_from("<26xHH", data, local)) :][:size]
            if method in (0, 8):
                content = zlib.decompressobj(-15).decompress(content, 1 << 22) if method else content
                struct.pack_into("<I", repaired, entry.start() + 16, zlib.crc32(content))
    return bytes(repaired)


def keyring(data):
    """Both copies of the identity and of the head, and both halves of each slot."""
    parts = [(at, file.IDENTITY_SPAN - file.SECTOR, 0) for at in (0, file.SECTOR)]
    parts += [(file.HEAD_AT + at, file.HEAD_SIZE, 0) for at in (0, file.SECTOR)]
    for number, at in enumerate(range(file.SLOTS_AT, len(data), slots.SIZE)):
        parts += [(at, slots.LABEL_AT, number), (at + slots.LABEL_AT, slots.SIZE - slots.LABEL_AT, number)]
    repaired = bytearray(data)
    for at, size, number in parts:
        if at + size <= len(data) and any(data[at : at + size]):
            repaired[at : at + size] = slots.checked(data[at : at + size - 4], number)
    return bytes(repaired)
