"""What a key folder holds: the keyring, the list of mirrors and the signing key."""

import struct
import zlib

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from unghost.keyring import file, slots
from unghost.keyring import mirror_list as roster
from unghost.keyring.signing_key import PUBLIC, SIGNING_KEY, load, public_keys
from unghost.keyring.slots import Cause, KeyRef, Kind, State

from . import checksums, homes
from .mutations import in_place, in_text
from .oracle import Target, require

_EDIT = struct.Struct("<H4s")


def slot(data, folder):
    raw, read = data[: slots.SIZE], slots.decode(7, data[: slots.SIZE])
    whole = len(raw) == slots.SIZE and zlib.crc32(raw[:36], 7).to_bytes(4, "little") == raw[36:40]
    require(whole or read.state in (State.DAMAGED, State.MISSING), "No damaged slot reads as destroyed or live.")
    require((read.state is State.LIVE) == bool(slots.live_key(7, raw)), "Only a live slot gives a key.")
    repaired = slots.checked(raw[:36], 7) + slots.checked(raw[40:60], 7)
    require(slots.decode(7, repaired).state is not State.DESTROYED or raw[0] == 3, "Only a marker is a forget.")


def _slot_seeds(folder):
    halves = [slots.marker(KeyRef(7, b"i" * 16), Cause.FORGOTTEN, 3), slots.held(7, b"k" * 32)]
    halves.append(slots.checked(b"\x01\0\0\0" + b"k" * 32, 7))
    return [half + slots.label_bytes(7, Kind.RECORD, b"t" * 16) for half in halves]


def keyring_header(data, folder):
    for raw in (data, checksums.keyring(data)):
        file.parse_head(raw[file.HEAD_AT :][: file.HEAD_SPAN])
        file.parse_mirroring(raw[file.MIRRORING_AT :][: file.MIRRORING.size])
        file.parse_identity(raw[: file.IDENTITY_SPAN])


def _header_seeds(folder):
    return [file.new_file(file.Identity(b"h" * 16, b"r" * 32), 32)[: file.MIRRORING_AT + file.MIRRORING.size]]


def keyring_file(data, folder):
    """A byte of flags, then bits to flip: a home's keys are random, so its own bytes would replay in no other."""
    path, flags = homes.reset(folder) / "keyring", data[0] if data else 0
    content = bytearray(path.read_bytes())
    for at, bits in _EDIT.iter_unpack(data[1:][: len(data[1:]) // _EDIT.size * _EDIT.size]):
        for place, bit in enumerate(bits, at):
            content[place % len(content)] ^= bit
    if flags & 6 == 6:
        del content[flags * 43 :]
    path.write_bytes(checksums.keyring(bytes(content)) if flags & 1 else content)
    homes.use(folder, forged=flags & 1)


def _file_seeds(folder):
    head = [file.HEAD_AT + at for at in (16, 20, 24, 28, 32)]
    some_slots = range(file.SLOTS_AT, file.SLOTS_AT + 6 * slots.SIZE, slots.SIZE)
    places = [16, 36, *head, file.STAMP_AT, file.MIRRORING_AT + 16, *some_slots, file.SLOTS_AT + slots.LABEL_AT]
    return [b"", *(bytes([number % 2 ^ 1]) + _EDIT.pack(at, b"\x02") for number, at in enumerate(places))]


def _own_words(keys):
    """What differs from one home to the next, under the names that stand for it in an input."""
    listed = roster.read(keys)
    words = {b"@home": listed.home}
    for copy in listed.copies:
        words |= {b"@%s%d" % (name.encode(), copy.number): getattr(copy, name) for name in ("id", "path", "birthmark")}
    return {name: word.encode() for name, word in words.items()}


def mirror_list(data, folder):
    keys = homes.reset(folder, mirrored=True)
    for name, word in _own_words(keys).items():
        data = data.replace(name, word)
    (keys / roster.LIST).write_bytes(data)
    homes.use(folder)


def _list_seeds(folder):
    keys = homes.reset(folder, mirrored=True)
    data = (keys / roster.LIST).read_bytes()
    for name, word in _own_words(keys).items():
        data = data.replace(word, name, 1)
    return [data, data.replace(b"active", b"abandoned")]


def signing_key(data, folder):
    (folder / f"{PUBLIC}1.pem").write_bytes(data)
    (folder / SIGNING_KEY).write_bytes(data)
    public_keys(folder)
    key = load(folder)
    key.public_key().verify(key.sign(b"text"), b"text")


def _key_seeds(folder):
    pem, found = serialization.Encoding.PEM, []
    for key in (ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32)), ec.derive_private_key(7, ec.SECP256R1())):
        found.append(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        found.append(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return found


TARGETS = {
    "keyring-slot": Target(slot, _slot_seeds, in_place),
    "keyring-header": Target(keyring_header, _header_seeds, in_place),
    "keyring-file": Target(keyring_file, _file_seeds, in_place),
    "mirror-list": Target(mirror_list, _list_seeds, in_text),
    "signing-key": Target(signing_key, _key_seeds, in_place),
}
