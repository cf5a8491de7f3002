"""The evidence file: a zip with the page, the receipts, the ledger and a signed manifest.

`verify` turns the file back into the snapshot that it was made from, so an auditor's totals come from the same code as
the owner's. It believes nothing in the file before the manifest's signature, and no key in the file at all.
"""

import io
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct

from unghost import disk, documents, times
from unghost.disk import Location
from unghost.errors import Error, InvalidInput, InvalidReceipt
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Link
from unghost.ledger.receipts import MANIFEST_TYPE, Envelope, LedgerPosition, Signer
from unghost.report import summary, verification
from unghost.report.model import Report, Result
from unghost.store.report_data import Snapshot, State, StoredReceipt

FORMAT = 1
MARK = MANIFEST_TYPE.encode()  # Near the start of the file, which is how `write` knows one.
MAX_MEMBER = 1 << 30

_MANIFEST, _PAGE, _RECEIPTS, _LEDGER, _STATE = (
    "manifest.json",
    "report.html",
    "receipts.jsonl",
    "ledger.jsonl",
    "state.json",
)
_LISTED = (_PAGE, _RECEIPTS, _LEDGER, _STATE)
_MAX_UNSIGNED = 64 << 10  # For the zip's directory and the manifest, which are read before any signature.
_DAMAGED = b"null"  # The line for what the home could not read. It keeps the file from verifying.
_NOT_A_ZIP = "This is not an evidence file as unghost writes it: it is damaged, cut short or packed again."
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)

# The sizes of a zip's fixed parts, without names.
_LOCAL_HEADER, _DIRECTORY_ENTRY, _ZIP64_LOCATOR, _END_RECORD = 30, 46, 20, 22

_T = TypeVar("_T")


class _Member(Struct, frozen=True):
    size: int
    sha256: str


class _Versioned(Struct):
    format: int


class _Manifest(Struct, frozen=True):
    format: int
    home: str
    made_at: str
    ledger: LedgerPosition
    members: dict[str, _Member]


def pack(taken: Snapshot, page: bytes, signer: Signer) -> bytes:
    members = {
        _PAGE: page,
        _RECEIPTS: b"".join(_receipt_line(stored) + b"\n" for stored in taken.receipts),
        _LEDGER: b"".join((link.body if chain.parse(link) else _DAMAGED) + b"\n" for link in taken.links),
        _STATE: msgspec.json.format(msgspec.json.encode(taken.state)) + b"\n",
    }
    if any(len(content) > MAX_MEMBER for content in members.values()):
        raise InvalidInput(
            f"This home is too large for an evidence file, whose members stop at {MAX_MEMBER >> 20} MiB."
        )
    digests = {name: _Member(len(content), sha256(content).hexdigest()) for name, content in members.items()}
    manifest = _Manifest(FORMAT, taken.home, times.iso(taken.state.now), _head(taken.links), digests)
    envelope = msgspec.to_builtins(signer.sign(msgspec.json.encode(manifest), MANIFEST_TYPE))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        marked = json.dumps({"payloadType": MANIFEST_TYPE} | envelope, indent=2)
        archive.writestr(_MANIFEST, marked + "\n", zipfile.ZIP_STORED)
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def _receipt_line(stored: StoredReceipt) -> bytes:
    with suppress(Error):
        receipt = receipts.from_envelope(receipts.stored_envelope(stored.envelope))
        return msgspec.json.encode(receipts.document_of(receipt))
    return _DAMAGED


def _head(links: list[Link]) -> LedgerPosition:
    last = links[-1] if links else Link(0, chain.NO_HASH, b"")
    return LedgerPosition(last.position, last.hash.hex() if isinstance(last.hash, bytes) else "")


def verify(file: Location | bytes, public_key: str | bytes) -> Report:
    """Check an evidence file, or its bytes, against a PEM key that you trust. Raises `InvalidReceipt`.

    It returns the report that follows from the file's ledger and receipts. A valid file can still show open cases:
    look at `complete`. It needs no home, and writes nothing to disk.

    1. The zip has no name twice, and no byte outside its members and their directory.
    2. The manifest is signed, as a manifest, by that key or by one of several in the text.
    3. The members are those that it lists, each with its size and digest.
    4. The ledger is that of the manifest's home, and ends at the manifest's head.
    5. Its hash chain is whole. Each outcome has one receipt, which one of those keys signed and which names it.
    """
    trusted = receipts.from_pem(public_key)
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else disk.checked_path(file, "The file").open("rb") as source:
            archive = _archive(source)  # 1
            envelope = _decode(_read(archive, _MANIFEST, _MAX_UNSIGNED), Envelope, _MANIFEST)
            signer = receipts.fingerprint(receipts.signer_among(envelope, trusted, MANIFEST_TYPE))  # 2
            manifest = _manifest(envelope.payload, archive.namelist())  # 3
            members = {name: _member(archive, name, manifest.members[name]) for name in _LISTED}
    except OSError as error:
        raise disk.failure("read the evidence file", error) from None
    links = list(_links(members.pop(_LEDGER)))
    _require_ledger_of(manifest, links)  # 4
    stored, state = list(_receipts(members.pop(_RECEIPTS))), _decode(members[_STATE], State, _STATE)
    try:
        report = summary.build(Snapshot(manifest.home, signer, trusted, links, stored, state))
    except (ValueError, TypeError, OverflowError, OSError):
        raise InvalidReceipt("The file is signed, but a time or a hash in it is malformed.") from None
    for check in report.ledger.checks:  # 5
        if check.result is Result.FAILED and check.name == verification.CHAIN:
            raise InvalidReceipt(check.detail)
        if check.result is Result.FAILED and check.name == verification.SIGNATURES:
            raise InvalidReceipt(f"{check.detail} After a rotation, the key file needs the earlier keys too.")
    return report


# The zip


def _archive(source: BinaryIO) -> zipfile.ZipFile:
    """Open a zip that holds nothing but its members. In any spare bytes, another program might find another page."""
    size = source.seek(0, os.SEEK_END)
    if not _has_short_directory(source, size):
        raise InvalidReceipt(_NOT_A_ZIP)
    try:
        archive = zipfile.ZipFile(source)
    except _BAD_ZIP:
        raise InvalidReceipt(_NOT_A_ZIP) from None
    found = archive.infolist()
    names = [each.orig_filename for each in found]
    if _MANIFEST not in names:
        raise InvalidReceipt(f"This is not an evidence file: it has no {_MANIFEST}.")
    if len(set(names)) < len(names):
        raise InvalidReceipt("The file has two members with one name.")
    used = sum(
        _LOCAL_HEADER + _DIRECTORY_ENTRY + 2 * len(each.orig_filename.encode()) + each.compress_size for each in found
    )
    if used + _END_RECORD != size or min(each.header_offset for each in found) != 0:
        raise InvalidReceipt(_NOT_A_ZIP)
    if not all(_has_true_header(source, each) for each in found):
        raise InvalidReceipt(_NOT_A_ZIP)
    return archive


def _has_true_header(source: BinaryIO, info: zipfile.ZipInfo) -> bool:
    """Whether a member's own header agrees with the zip's directory.

    A zip describes each member twice. `zipfile` goes by the directory, and some programs by the header.
    """
    source.seek(info.header_offset)
    header = source.read(_LOCAL_HEADER)
    described = (info.flag_bits, info.compress_type, info.CRC, info.compress_size, info.file_size, 0)
    return len(header) == _LOCAL_HEADER and struct.unpack("<6x2H4x3L2xH", header) == described


def _has_short_directory(source: BinaryIO, size: int) -> bool:
    """Whether the zip ends plainly, with a directory that is small enough to load.

    `zipfile` loads the whole directory, however many millions of members that lists.
    """
    source.seek(max(0, size - _ZIP64_LOCATOR - _END_RECORD))
    locator, end = source.read(_ZIP64_LOCATOR), source.read(_END_RECORD)
    is_plain = end.startswith(b"PK\5\6") and end[20:] == b"\0\0" and not locator.startswith(b"PK\6\7")
    return is_plain and int.from_bytes(end[12:16], "little") <= _MAX_UNSIGNED


def _read(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    info = archive.getinfo(name)
    if info.file_size > limit:
        raise InvalidReceipt(f"{name} is larger than {limit:,} bytes.")
    # With any other method, `zipfile` unpacks without a bound.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 1:
        raise InvalidReceipt(f"{name} is encrypted, or packed by a method that unghost does not use.")
    try:
        with archive.open(info) as member:
            return member.read(info.file_size + 1)
    except _BAD_ZIP:
        raise InvalidReceipt(f"{name} is damaged.") from None


def _member(archive: zipfile.ZipFile, name: str, signed: _Member) -> bytes:
    if archive.getinfo(name).file_size == signed.size:
        content = _read(archive, name, MAX_MEMBER)
        if sha256(content).hexdigest() == signed.sha256:
            return content
    raise InvalidReceipt(f"{name} is not the one that was signed.")


# Its members


def _decode(content: bytes, kind: type[_T], name: str) -> _T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise InvalidReceipt(f"{name} is malformed.") from None


def _manifest(payload: bytes, names: list[str]) -> _Manifest:
    """Read the signed manifest, and hold the zip's members against it. A newer format may have others."""
    if (version := _decode(payload, _Versioned, _MANIFEST).format) != FORMAT:
        raise InvalidInput(f"The evidence file has format {version}. Upgrade unghost to verify it.")
    manifest = _decode(payload, _Manifest, _MANIFEST)
    if manifest.members.keys() != set(_LISTED):
        raise InvalidReceipt("The manifest does not list the members of an evidence file.")
    if missing := [name for name in _LISTED if name not in names]:
        raise InvalidReceipt(f"The file lacks {' and '.join(missing)}.")
    if set(names) - {_MANIFEST, *_LISTED}:
        raise InvalidReceipt("The file has a member that the manifest does not list.")
    return manifest


def _lines(content: bytes) -> Iterator[tuple[int, bytes]]:
    return enumerate((line.removesuffix(b"\n") for line in io.BytesIO(content)), 1)


def _links(content: bytes) -> Iterator[Link]:
    last = 0
    for number, line in _lines(content):
        link = chain.link_of(line)
        if link is None or link.position <= last:
            raise InvalidReceipt(f"Line {number:,} of {_LEDGER} is damaged or out of order.")
        last = link.position
        yield link


def _require_ledger_of(manifest: _Manifest, links: list[Link]) -> None:
    first = chain.parse(links[0]) if links else None
    if first is None or first.home != manifest.home:
        raise InvalidReceipt("The ledger does not begin with the making of the manifest's home.")
    if _head(links) != manifest.ledger:
        raise InvalidReceipt("The ledger does not end at the entry that the manifest names.")


def _receipts(content: bytes) -> Iterator[StoredReceipt]:
    """Yield the receipts, checking that each shows what its envelope holds. The audit checks the signatures."""
    for number, line in _lines(content):
        receipt = None
        with suppress(InvalidInput):
            receipt = receipts.unverified(documents.parse(line, "The receipt", receipts.MAX_BYTES))
        if receipt is None:
            raise InvalidReceipt(f"Line {number:,} of {_RECEIPTS} is damaged or was changed.")
        position = receipts.statement_of(receipt).ledger.position
        yield StoredReceipt(position, position, msgspec.msgpack.encode(receipts.envelope_of(receipt)))
