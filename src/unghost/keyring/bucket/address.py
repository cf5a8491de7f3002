"""A bucket's URL. No message repeats one, since somebody may have put a secret into it."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from unghost import extras
from unghost.errors import InvalidInput
from unghost.keyring.paged import store

_FORM = "Write it like s3://BUCKET/PREFIX?snapshots=none"
_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
_SEGMENT = re.compile(r"[\w-][\w.@=+-]*", re.ASCII)
_LONGEST_PREFIX = 900  # An object's name may have 1,024 bytes.


@dataclass(frozen=True)
class BucketAddress(store.Address):
    bucket: str
    prefix: str  # Empty, or it ends in a slash.

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")


def is_bucket_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith("s3://")


def parse(url: str) -> BucketAddress:
    try:
        parts = urlsplit(url)
        options = parse_qsl(parts.query, keep_blank_values=True, max_num_fields=20)
    except ValueError:
        raise InvalidInput(f"The keys' URL is malformed. {_FORM}") from None
    if "@" in parts.netloc or ":" in parts.netloc:
        raise InvalidInput("The keys' URL names only a bucket. Credentials and AWS_ENDPOINT_URL go in the environment.")
    segments = path.split("/") if (path := parts.path.strip("/")) else []
    named = _BUCKET.fullmatch(parts.netloc) and all(map(_SEGMENT.fullmatch, segments))
    if not named or parts.fragment or len(path) > _LONGEST_PREFIX:
        raise InvalidInput(f"The keys' URL needs a bucket, and a prefix of letters, digits and _-.@=+ alone. {_FORM}")
    address = BucketAddress(parts.netloc, "".join(f"{each}/" for each in segments), **store.options(options))
    extras.require("boto3", "s3")
    return address
