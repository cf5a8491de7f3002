"""Pages as objects in a bucket, written by `If-Match`.

An object has its version's number, since S3 has none that can be compared. It also has a nonce, so that no two writes
share an ETag, and so that a write whose answer was lost can be recognised.
"""

import base64
import os
from contextlib import suppress
from hashlib import md5
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from unghost.errors import KeyringError
from unghost.keyring.bucket import settings
from unghost.keyring.bucket.address import BucketAddress
from unghost.keyring.bucket.api import Api, Refused
from unghost.keyring.paged.store import Conflict, Copies, Remark, Secret, Timing, WentBack

FORMAT = 1

_PROBE = "probe"
_AT_ONCE = 1000  # The most versions that one request deletes.
_ROUNDS = 4  # Of deleting and listing again. Others may add versions meanwhile.


class _Stored(Struct, frozen=True):
    format: int
    version: int
    nonce: str
    data: dict[str, Any]


class _Object(NamedTuple):
    stored: _Stored
    etag: str
    id: str  # Of its version in S3.


class Bucket:
    timing = Timing(trust=5.0, labels=5.0, takeover=6.0, linger=600.0)
    is_far = True
    name = "keyring in a bucket"
    how = "slots overwritten by a conditional write, older versions deleted and listed again, and the page read back"
    not_covered = "what the bucket's provider keeps of overwritten objects, and copies that others made of the bucket"

    def __init__(self, address: BucketAddress) -> None:
        self.address, self._api = address, Api(address)
        self._seen: dict[str, tuple[int, str]] = {}  # By name, the version that was met last, and its ETag.
        self._is_proven = False

    def close(self) -> None:
        self._api.close()

    def error(self, problem: str) -> KeyringError:
        return self._api.error(problem)

    def read(self, name: str) -> Secret | None:
        found = self._get(name)
        return Secret(found.stored.version, found.stored.data) if found else None

    def write(self, name: str, data: dict[str, Any], after: int) -> int:
        self._prove_conditions()
        version, etag = self._seen.get(name, (0, ""))
        if after and version != after:
            raise Conflict
        stored = _Stored(FORMAT, after + 1, os.urandom(8).hex(), data)
        if written := self._put(name, msgspec.json.encode(stored), etag if after else None):
            self._seen[name] = (stored.version, written)
        elif not ((found := self._get(name)) and found.stored.nonce == stored.nonce):  # An earlier try may have won.
            raise Conflict
        return stored.version

    def destroy_before(self, name: str, version: int, *, first_try: bool = False) -> bool:
        """Delete every older version, and return whether a listing then shows none.

        Only a read tells which version is the current one: a listing can be late, or call two of them the latest.
        """
        seen, etag = self._seen.get(name, (0, ""))
        later = {etag} if seen >= version else set()  # The ETags of this version and of its successors.
        try:
            for _ in range(_ROUNDS):
                if (listed := self._versions(name)) and later.issuperset(listed.values()):
                    return True
                current = self._get(name)
                if current is None or current.stored.version < version:
                    raise WentBack(*self.error("went back to an earlier state in the middle of a change").args)
                later.add(current.etag)
                # All were listed before that read, so none of the others can be newer.
                self._delete(name, [each for each, etag in listed.items() if each != current.id and etag not in later])
        except Refused:
            return settings.was_never_versioned(self._api)
        return False

    def require_fit(self, *, new: bool) -> Copies:
        found = settings.require_fit(self._api, new=new)
        if new:
            self._prove_conditions()
        return found.copies

    def copies(self) -> Copies:
        return settings.read(self._api).copies

    def remarks(self) -> list[Remark]:
        return settings.remarks(self._api, self._key("head"))

    def _prove_conditions(self) -> None:
        """Before the first write, see two fail that must. A server that took them would lose keys and forgets."""
        if self._is_proven:
            return
        wrong = f'"{os.urandom(16).hex()}"'
        if self._put(_PROBE, b"{}", None) and self._put(_PROBE, b"{}", None):  # The first makes it, if it is not there.
            raise self.error("ignores If-None-Match. Keys need a server that honours conditional writes")
        if self._put(_PROBE, b"{}", wrong):
            raise self.error("ignores If-Match. Keys need a server that honours conditional writes")
        self._is_proven = True

    def _key(self, name: str) -> str:
        return f"{self.address.prefix}{name}.json"  # With the suffix, no name is the start of another.

    def _get(self, name: str) -> _Object | None:
        try:
            answer = self._api.call("get_object", Key=self._key(name))
        except Refused as refused:
            if refused.code == "NoSuchKey":  # A proxy's own 404 must not pass for a page that is not there.
                return None
            raise self._refusal(refused, f"read '{name}'", "s3:GetObject or s3:ListBucket") from None
        try:
            stored = msgspec.json.decode(answer["Body"], type=_Stored)
            found = _Object(stored, _bare(answer["ETag"]), answer.get("VersionId", "null"))
        except (msgspec.DecodeError, KeyError, RecursionError, UnicodeError):
            raise self.error(f"has a '{name}' that is damaged, or is not unghost's") from None
        if stored.format != FORMAT:
            raise self.error(f"has a keyring of format {stored.format}. Upgrade unghost to open it")
        self._seen[name] = (stored.version, found.etag)
        return found

    def _put(self, name: str, body: bytes, etag: str | None) -> str | None:
        """Replace the object with that ETag, or for None make it. Returns the new ETag, or None for a lost race."""
        condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": f'"{_bare(etag)}"'}
        digest = base64.b64encode(md5(body, usedforsecurity=False).digest()).decode()
        try:
            answer = self._api.call("put_object", Key=self._key(name), Body=body, ContentMD5=digest, **condition)
        except Refused as refused:
            if refused.status == 412 or refused.code == "NoSuchKey":
                return None
            if refused.is_unsupported:
                raise self.error("has no conditional writes. Keys need a server that honours them") from None
            raise self._refusal(refused, f"write '{name}'", "s3:PutObject") from None
        if "ETag" not in answer:
            raise self.error("answers, but not as S3 does. Check AWS_ENDPOINT_URL")
        return _bare(answer["ETag"])

    def _versions(self, name: str) -> dict[str, str]:
        """Return the ETag of each version, by its id."""
        key = self._key(name)
        found: dict[str, str] = {}
        place: dict[str, str] = {}
        while True:
            answer = self._api.call("list_object_versions", Prefix=key, **place)
            ours = (each for each in answer.get("Versions", ()) if each.get("Key") == key)
            found |= {each.get("VersionId") or "null": _bare(each.get("ETag", "")) for each in ours}
            if not answer.get("IsTruncated"):
                return found
            following = {marker: answer.get(f"Next{marker}", "") for marker in ("KeyMarker", "VersionIdMarker")}
            if following == place:
                raise self.error("lists versions without an end")
            place = following

    def _delete(self, name: str, ids: list[str]) -> None:
        """Delete these versions.

        A refusal is left for the next listing to show, since another client may only have been first.
        """
        versions = [{"Key": self._key(name), "VersionId": each} for each in ids]
        for batch in (versions[start : start + _AT_ONCE] for start in range(0, len(versions), _AT_ONCE)):
            with suppress(Refused):  # Not every provider takes the checksum that this request needs.
                if len(batch) > 1 and not self._api.call("delete_objects", Delete={"Objects": batch}).get("Errors"):
                    continue
            with suppress(Refused):
                for version in batch:
                    self._api.call("delete_object", **version)

    def _refusal(self, refused: Refused, doing: str, right: str) -> KeyringError:
        advice = f"The credentials may lack {right}" if refused.status == 403 else "Check the URL and the AWS settings"
        return self.error(f"refused to {doing} (status {refused.status}). {advice}")


def _bare(etag: str) -> str:
    """Servers differ in whether a listing's ETags have quotes."""
    return etag.strip('"')
