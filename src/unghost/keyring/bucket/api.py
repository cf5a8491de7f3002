"""Requests to S3 through boto3, each with a bounded wait, and what their failures mean."""

import random
import time
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.parsers
import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.handlers import add_expect_header
from botocore.loaders import create_loader

from unghost.errors import KeyringError
from unghost.keyring.bucket.address import BucketAddress
from unghost.keyring.paged.parallel import AT_ONCE
from unghost.keyring.paged.store import is_loopback

_REST = 1.0  # After giving up, calls fail at once for this long, so that one forget does not wait many times.
_MODELS = create_loader()  # Shared, since reading S3's description takes longer than many requests.
_STALE = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidAccessKeyId", "SignatureDoesNotMatch"}
_BUSY = {"SlowDown", "RequestTimeout", "Throttling", "ThrottlingException", "RequestLimitExceeded", "BadDigest"}
_FATAL = {
    "NoSuchBucket": "does not exist. Make it first",
    "RequestTimeTooSkewed": "refuses this machine's clock. Set the clock",
}
_LOST = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)


class Refused(Exception):
    """The server understood a request, and said no."""

    def __init__(self, status: int, code: str) -> None:
        self.status, self.code = status, code

    @property
    def is_unsupported(self) -> bool:
        return self.status == 501 or self.code in ("NotImplemented", "UnsupportedOperation")


class Api:
    """Threads may share it."""

    def __init__(self, address: BucketAddress, *, signed: bool = True) -> None:
        self.address, self._signed = address, signed
        self._resting: tuple[float, str] = (0.0, "")
        self._s3 = self._connect()

    def close(self) -> None:
        self._s3.close()

    def error(self, problem: str) -> KeyringError:
        return KeyringError(f"The bucket at {self.address} {problem}.")

    def call(self, operation: str, **arguments: object) -> dict[str, Any]:
        """Make a request, and again while the server is busy or away. So it must be one that can be repeated."""
        deadline, pause, renewed = time.monotonic() + self.address.timeout, 0.02, False
        while True:
            if time.monotonic() < self._resting[0]:
                raise self.error(self._resting[1])
            try:
                return self._request(operation, arguments)
            except _StaleCredentials as stale:
                if renewed:
                    raise self.error(f"refused the credentials ({stale}). They may have expired") from None
                self._s3, renewed = self._connect(), True  # An agent may have put new ones in place.
            except _Outage as outage:
                if time.monotonic() + pause >= deadline:
                    self._resting = (time.monotonic() + _REST, str(outage))
                    raise self.error(str(outage)) from None
                time.sleep(random.uniform(0.5, 1) * (pause := min(2 * pause, 1.0)))

    def _request(self, operation: str, arguments: dict[str, object]) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = getattr(self._s3, operation)(Bucket=self.address.bucket, **arguments)
            return answer | {"Body": answer["Body"].read()} if "Body" in answer else answer
        except exceptions.ClientError as error:
            code = str(error.response.get("Error", {}).get("Code", ""))
            raise self._meaning(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500), code) from None
        except exceptions.SSLError:
            raise self.error("has a certificate that cannot be verified. Name its authority in AWS_CA_BUNDLE") from None
        except (*_LOST, exceptions.FlexibleChecksumError):
            raise _Outage("does not answer") from None
        except exceptions.NoCredentialsError:
            raise self.error("needs credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and its secret") from None
        except (exceptions.BotoCoreError, RuntimeError) as error:  # The second is for credentials that stay expired.
            raise self.error(f"cannot be reached with these AWS settings ({type(error).__name__})") from None
        except botocore.parsers.ResponseParserError:
            raise self.error("answers, but not as S3 does. Check AWS_ENDPOINT_URL") from None

    def _meaning(self, status: int, code: str) -> Exception:
        if code in _STALE:
            return _StaleCredentials(code)
        if code in _FATAL:
            return self.error(_FATAL[code])
        if status in (408, 409, 429) or code in _BUSY:
            return _Outage("is too busy to answer")
        refused = Refused(status, code)
        return _Outage("fails to answer") if status >= 500 and not refused.is_unsupported else refused

    def _connect(self) -> Any:
        session, wait = botocore.session.get_session(), self.address.timeout
        session.register_component("data_loader", _MODELS)
        config = Config(
            connect_timeout=wait / 2,
            read_timeout=wait / 2,  # So that a lost answer leaves time for another try.
            retries={"total_max_attempts": 1},
            max_pool_connections=AT_ONCE + 2,
            request_checksum_calculation="when_required",  # Other providers lack Amazon's newer checksums.
            response_checksum_validation="when_required",
            signature_version=None if self._signed else UNSIGNED,
        )
        try:
            maker = boto3.Session(botocore_session=session)
            maker.events.unregister("before-call.s3", add_expect_header)  # It costs each write a round trip.
            s3 = maker.client("s3", config=config)
            if (endpoint := urlsplit(s3.meta.endpoint_url)).scheme == "https":
                return s3
            if is_loopback(endpoint.hostname or ""):
                return maker.client("s3", config=config.merge(Config(proxies={})))  # A proxy would see the keys.
        except (exceptions.BotoCoreError, ValueError) as error:
            raise self.error(f"cannot be reached with these AWS settings ({type(error).__name__})") from None
        raise self.error("has an http:// endpoint, which would get the keys unencrypted. That is for loopback only")


class _Outage(Exception):
    """Worth another try."""


class _StaleCredentials(Exception):
    """Worth one more, with the credentials read anew."""
