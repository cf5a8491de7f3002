"""The few KV v2 calls that the keyring needs, each with a bounded wait.

A standby may answer a read with an older state, so a read that lacks what this process knows is repeated for up to
`Timing.lag`. What is still older then was restored. No consistency header is sent, since a server may honour
none, and the index in `X-Vault-Index` would cover only this client's own writes.
"""

import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

from unghost import extras
from unghost.errors import KeyringError
from unghost.keyring.paged.store import Conflict, Copies, Remark, Secret, Timing, WentBack, caught_up
from unghost.keyring.vault import token as tokens
from unghost.keyring.vault.address import VaultAddress, is_private

_REST = 1.0  # After giving up, calls fail at once for this long, so that one forget does not wait many times.
_PRUNED = 2  # Versions below the listed ones that a write which failed may have left behind.
_FOREIGN = "answers, but not as Vault does. Check the URL, and any proxy in between"

# By address and name, the version that each secret is known to have reached. A process has many connections.
_reached: dict[str, dict[str, int]] = {}


class Client:
    timing = Timing(trust=0.25, labels=0.25, takeover=1.0, lag=0.7)
    is_far = False
    how = "slots overwritten by check-and-set, older versions destroyed, and page and metadata read back"
    not_covered = (
        "the key server's own log and free pages, which it encrypts, an audit device that logs raw, and lagging nodes"
    )

    def __init__(self, address: VaultAddress) -> None:
        hvac = extras.require("hvac", "vault")
        self.address, self._errors = address, hvac.exceptions
        self.name = f"keyring at {address.server}"
        self._find_token: Callable[[], str | None] = hvac.utils.get_token_from_env
        if not (token := (self._find_token() or "").strip()) or not (token.isascii() and token.isprintable()):
            raise self.error("needs a token. Put one into VAULT_TOKEN")
        # hvac would take the authority from the environment as it was when hvac was imported.
        authority = os.environ.get("VAULT_CACERT") or os.environ.get("VAULT_CAPATH") or True
        namespace = os.environ.get("VAULT_NAMESPACE") or None
        self._vault = hvac.Client(address.server, token, verify=authority, timeout=address.timeout, namespace=namespace)
        self._vault.adapter.session.trust_env = False  # No proxy that the user did not mean for keys.
        self._vault.adapter.session.hooks["response"].append(self._vet_redirect)
        self._unpruned: set[str] = set()
        self._reached = _reached.setdefault(str(address), {})
        self._resting: tuple[float, str] = (0.0, "")
        self._closed = threading.Event()
        threading.Thread(target=self._keep_token, name="unghost-vault-token", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._vault.adapter.close()

    def error(self, problem: str) -> KeyringError:
        return KeyringError(f"Vault at {self.address} {problem}.")

    def read(self, name: str) -> Secret | None:
        known = self._reached.get(name, 0)
        found = caught_up(self.timing, lambda: self._read(name), lambda found: _version(found) >= known)
        if _version(found) < known:  # A snapshot was restored, so waiting for the other secrets would be in vain too.
            self._reached.clear()
        self._note(name, _version(found))
        return found

    def _note(self, name: str, version: int) -> None:
        if version > self._reached.get(name, 0):
            self._reached[name] = version

    def _read(self, name: str) -> Secret | None:
        answer = self._call("get", "data", name)
        if answer is None:
            return None
        try:
            data, about = answer["data"]["data"], answer["data"]["metadata"]
            version, deleted = about["version"], about["deletion_time"]
        except (KeyError, TypeError):
            raise self.error("is not a KV version 2 mount") from None
        if not isinstance(data, dict):
            raise self.error(f"has had '{name}' deleted. Nothing was forgotten by that; try `vault kv undelete`")
        self._refuse_expiry(deleted)
        return Secret(version, data)

    def write(self, name: str, data: dict[str, Any], after: int) -> int:
        try:
            answer = self._call("post", "data", name, {"options": {"cas": after}, "data": data}, repeat=not after)
        except _Overtaken:
            self._note(name, after + 1)
            raise
        if not isinstance(answer, dict):
            raise self.error("is not a KV version 2 mount")
        if "cleaning up old versions" in str(answer.get("warnings")):
            self._unpruned.add(name)
        self._refuse_expiry(answer["data"]["deletion_time"])
        self._note(name, version := int(answer["data"]["version"]))
        return version

    def destroy_before(self, name: str, version: int, *, first_try: bool = False) -> bool:
        with suppress(_Forbidden):
            return self._destroy_before(name, version, first_try)
        return False

    def require_fit(self, *, new: bool) -> Copies:
        """Ask nothing, since every answer shows the one setting that matters."""
        return Copies()

    def copies(self) -> Copies:
        return Copies()

    def remarks(self) -> list[Remark]:
        with suppress(self._errors.VaultError, KeyringError, OSError, KeyError, TypeError):
            return [tokens.remark(self._vault.auth.token, (self._errors.InvalidRequest, self._errors.Forbidden))]
        return [Remark(tokens.CHECK, True, "Vault did not say when it ends. Run doctor again", advice=True)]

    def _destroy_before(self, name: str, version: int, first_try: bool) -> bool:
        """Whether Vault acknowledged it, and the metadata then shows every older version as destroyed.

        Vault updates the metadata before it deletes a version's data, whether it destroys or prunes. So after any
        try that may have failed, the versions are named again although they are listed as gone.
        """
        if first_try and name not in self._unpruned:
            due = {version - 1} - {0}  # Each one named costs a write, and the rest are usually gone.
        else:
            oldest = min(self._versions_before(name, version), default=version)
            due = set(range(max(oldest - _PRUNED, 1), version))
        awaited: set[int] = set()
        for _ in range(4):
            named: set[int] = set()
            if due:
                with suppress(Conflict):
                    self._call("post", "destroy", name, {"versions": sorted(due)}, repeat=False)
                    named, due = due, set()
            listed = self._versions_before(name, version, named - awaited)
            awaited |= named
            due.update(number for number, gone in listed.items() if not gone)
            if not due:
                self._unpruned.discard(name)
                return True
        return False

    def _versions_before(self, name: str, version: int, destroyed: Collection[int] = ()) -> dict[int, bool]:
        """Return those listed, and whether each is destroyed. One that is only deleted can be undeleted.

        A standby is given time to show `version`, and the versions that were just `destroyed`.
        """

        def is_current(answer: Any) -> bool:
            if not answer or answer["data"]["current_version"] < version:
                return False
            return all(about["destroyed"] for n, about in answer["data"]["versions"].items() if int(n) in destroyed)

        answer = caught_up(self.timing, lambda: self._call("get", "metadata", name), is_current)
        if (current := answer["data"]["current_version"] if answer else 0) < version:
            error = WentBack(*self.error("went back to an earlier state in the middle of a change").args)
            error.emptied = current if current and answer["data"]["versions"][str(current)]["destroyed"] else None
            raise error
        listed = answer["data"]["versions"].items()
        return {int(number): about["destroyed"] is True for number, about in listed if int(number) < version}

    def _vet_redirect(self, answer: Any, **_: object) -> None:
        """Refuse a redirect that would turn a write into a read, or send the keys unencrypted.

        A standby sends us to the leader's `api_addr`, and the token and the keys would follow anywhere.
        """
        if answer.is_redirect:
            if answer.status_code not in (307, 308):  # The others turn a write into a read.
                raise self.error(_FOREIGN)
            if not is_private(urljoin(answer.url, answer.headers["location"]), self.address):
                raise self.error("redirects to an address that would get the keys unencrypted. Check its api_addr")

    def _refuse_expiry(self, deletion_time: object) -> None:
        if deletion_time:
            raise self.error("would delete the keys by itself. Set delete_version_after to 0 for the mount and path")

    def _call(self, method: str, part: str, name: str, body: object = None, *, repeat: bool = True) -> Any:
        """Make a request, and again while the server is away.

        A call that names a version is not repeated: the outage may be a restore, which uses the numbers again.
        """
        path = f"{self.address.mount}/{part}/{self.address.path}/{name}"
        until, problem = self._resting
        deadline, pause = time.monotonic() + self.address.timeout, 0.02
        while time.monotonic() >= until:
            try:
                return self._request(method, path, body, deadline)
            except _Outage as outage:
                problem, unseen = str(outage), isinstance(outage, _Throttled)
            if time.monotonic() + pause >= deadline:
                self._resting = (until := time.monotonic() + _REST, problem)
            else:
                time.sleep(pause := min(2 * pause, 0.5))
                if not (repeat or unseen):
                    raise Conflict
        raise self.error(problem)

    def _request(self, method: str, path: str, body: object, deadline: float) -> Any:
        from requests import exceptions

        errors, wait = self._errors, max(deadline - time.monotonic(), 0.1)
        try:
            answer = self._vault.adapter.request(method, f"/v1/{path}", json=body, timeout=wait)
            if isinstance(answer, dict) or method != "get":
                return answer
            problem = _FOREIGN
        except errors.InvalidPath as error:
            if not isinstance(error.json, dict):  # A proxy's page must not pass for a secret that is not there.
                problem = _FOREIGN
            elif error.errors or method != "get":
                problem = "has no KV version 2 mount of that name. Write a slash in a mount's name as %2F"
            else:  # A deleted secret comes with its metadata.
                return error.json if error.json.get("data") else None
        except errors.InvalidRequest as error:
            if "check-and-set" in str(error.errors):
                raise _Overtaken from None
            if "Upgrading from non-versioned" in str(error.errors):
                raise _Outage("is still preparing the mount") from None
            problem = f"refused a request on {path} as invalid"
        except (errors.Forbidden, errors.Unauthorized):
            if (token := (self._find_token() or "").strip()) and token != self._vault.token:
                self._vault.token = token  # An agent has put a new one in place.
                raise _Outage("refused the token") from None
            problem = f"refused the token for {path}. It may have expired, or its policy may lack that path"
            raise _Forbidden(*self.error(problem).args) from None
        except exceptions.SSLError:
            problem = "has a certificate that cannot be verified. Name its authority in VAULT_CACERT"
        except errors.RateLimitExceeded:
            raise _Throttled("refuses requests for its rate limit quota") from None
        except errors.VaultDown:
            raise _Outage("is sealed, or has no leader") from None
        except (errors.VaultError, exceptions.RequestException):
            raise _Outage("does not answer") from None
        except OSError:
            problem = "cannot be verified, since the file in VAULT_CACERT or VAULT_CLIENT_CERT is missing"
        raise self.error(problem)

    def _keep_token(self) -> None:
        """Renew the token until the client is closed, also while the program is idle.

        One that cannot be renewed is asked about rarely, in case it changes.
        """
        wait = 0.0
        while not self._closed.wait(wait):
            wait = min(max(wait / 2, 1.0), 60.0)
            with suppress(self._errors.VaultError, KeyringError, OSError, KeyError, TypeError):
                try:
                    lease = tokens.renew(self._vault.auth.token)
                    tokens.warn_if_ending(lease, self._vault.token)
                    wait = max(lease.seconds / 3, 0.2)
                except (self._errors.InvalidRequest, self._errors.Forbidden):
                    wait = 600.0


def _version(secret: Secret | None) -> int:
    return secret.version if secret else 0


class _Overtaken(Conflict):
    """Check-and-set found another version."""


class _Forbidden(KeyringError):
    """The token does not allow it."""


class _Outage(Exception):
    """Worth another try."""


class _Throttled(_Outage):
    """Vault is up and has not looked at the request, so even a write can be sent again."""
