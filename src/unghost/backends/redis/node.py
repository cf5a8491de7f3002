"""One Redis server: reading from it, and having it rewrite its files."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from unghost import extras
from unghost.backends.redis import values
from unghost.errors import BackendError
from unghost.guard.protocol import Namespace

PAGE = 500

_CHILDREN = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled")
_OUTCOMES = {"BGSAVE": "rdb_last_bgsave_status", "BGREWRITEAOF": "aof_last_bgrewrite_status"}


class Node:
    def __init__(self, host: str, port: int, settings: dict[str, Any]) -> None:
        self.host, self.port, self.settings = host, port, settings
        self.name = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._redis = extras.require("redis", "redis")
        # The guard does its own retrying, within its deadline.
        once = extras.require("redis.retry", "redis").Retry(extras.require("redis.backoff", "redis").NoBackoff(), 0)
        self._client = self._redis.Redis(host, port, protocol=2, retry=once, **settings)
        self._client.response_callbacks.clear()  # Raw replies are the same in every version of the client.

    def call(self, *command: Any) -> Any:
        return self._client.execute_command(*command)

    def call_if_allowed(self, *command: Any) -> Any:
        """Run a command and return its reply, or None if the server refuses it, as managed ones do."""
        try:
            return self.call(*command)
        except self._redis.ResponseError as error:
            if str(error).startswith("BUSY"):  # With a script. That passes, so the step must not be skipped.
                raise
            return None

    def atomically(self, *commands: tuple[Any, ...]) -> bool:
        """Run these commands in one transaction. It returns False if the server refuses."""
        try:
            self._all(commands, transaction=True)
        except self._redis.ResponseError:
            return False
        return True

    def info(self, *section: str) -> dict[str, str]:
        lines = self.call("INFO", *section).decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def info_if_up(self) -> dict[str, str]:
        try:
            return self.info()
        except self._redis.RedisError:
            return {}

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        return self.typed([values.full_key(key, namespace)])[0][1]

    def typed(self, keys: Sequence[bytes]) -> list[tuple[bytes, Any]]:
        """Return each key's type and value. A missing key has the type `none`."""
        kinds = self._all([("TYPE", key) for key in keys])
        present = {
            key: values.READINGS.get(kind, values.OPAQUE)
            for key, kind in zip(keys, kinds, strict=True)
            if kind != b"none"
        }
        replies = self._all([(command, key, *rest) for key, (command, rest, _) in present.items()])
        # A collection that went after its TYPE reads as empty, which only a stream can really be.
        found = {
            key: reply
            for key, reply in zip(present, replies, strict=True)
            if reply is not None and (reply != [] or present[key] is values.READINGS[b"stream"])
        }
        return [
            (kind, present[key][2](found[key])) if key in found else (b"none", None)
            for key, kind in zip(keys, kinds, strict=True)
        ]

    def ttls(self, keys: Sequence[bytes]) -> list[int]:
        return self._all([("PTTL", key) for key in keys])

    def persist(self, key: bytes) -> None:
        """Remove the expiry of a key and of its fields.

        Since Redis 7.4 each field of a hash can have an expiry too, which PERSIST leaves.
        """
        self.call("PERSIST", key)
        fields = self.call("HKEYS", key) if self.call("TYPE", key) == b"hash" else []
        try:
            for page in (fields[start : start + PAGE] for start in range(0, len(fields), PAGE)):
                self.call("HPERSIST", key, "FIELDS", len(page), *page)
        except self._redis.ResponseError as error:
            if "unknown command" not in str(error):
                raise

    def replace(self, key: bytes, command: str, parts: list[Any]) -> None:
        """Replace a value with a collection in one step, and keep its expiry."""
        with self._client.pipeline() as transaction:
            transaction.watch(key)
            left = transaction.execute_command("PTTL", key)
            transaction.multi()
            transaction.execute_command("DEL", key)
            transaction.execute_command(command, key, *parts)
            if left >= 0:
                transaction.execute_command("PEXPIRE", key, left)
            transaction.execute()

    def pages(self, pattern: bytes) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, keys = self.call("SCAN", cursor or 0, "MATCH", pattern, "COUNT", PAGE)
            yield keys

    def has_applied(self, history: str, offset: int) -> bool:
        info = self.info_if_up()
        return info.get("master_replid") == history and int(info.get("slave_repl_offset", -1)) >= offset

    def rewrite(self, command: str, deadline: float) -> None:
        """Start BGSAVE or BGREWRITEAOF, and wait until it has succeeded.

        A rewrite that is already running may have forked before the forget, so only our own counts.
        """
        wait(partial(self._starts, command), deadline, f"{self.name} to start {command}")
        wait(self._is_idle, deadline, f"{self.name} to finish {command}")
        if self.info("persistence").get(_OUTCOMES[command]) != "ok":
            raise BackendError(f"{command} failed on {self.name}. Its log says why.")

    def close(self) -> None:
        self._client.close()

    def _starts(self, command: str) -> bool:
        if not self._is_idle():
            return False
        try:
            self.call(command)
        except self._redis.ResponseError as error:
            if "in progress" in str(error) or "child process" in str(error):
                return False
            raise BackendError(f"{self.name} refused {command}. Purge as a user who may run it.") from None
        return True

    def _is_idle(self) -> bool:
        info = self.info("persistence")
        return all(info.get(child, "0") == "0" for child in _CHILDREN)

    def _all(self, commands: Sequence[tuple[Any, ...]], *, transaction: bool = False) -> list[Any]:
        with self._client.pipeline(transaction=transaction) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())


def wait(done: Callable[[], bool], deadline: float, what: str) -> None:
    pause = 0.005
    while not done():
        if time.monotonic() >= deadline:
            raise BackendError(f"The purge gave up waiting for {what}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.25)
