"""A Redis primary and a replica, each with an append-only file and a snapshot."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.stores import Store, missing

PROGRAM = os.environ.get("UNGHOST_TEST_REDIS", "redis-server")
PERSISTENT = ("--appendonly", "yes", "--save", "3600 1")
# A busy test machine would otherwise fill the slow log by chance.
QUICK = ("--repl-diskless-sync-delay", "0", "--hz", "100", "--slowlog-log-slower-than", "-1")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(done):
    deadline = time.monotonic() + 30
    while not done():
        assert time.monotonic() < deadline, "Redis did not get there"
        time.sleep(0.01)


class Server:
    def __init__(self, folder, *options, primary=None, password=None, port=None, output=subprocess.DEVNULL):
        self._redis = pytest.importorskip("redis")
        if not shutil.which(PROGRAM):
            missing("redis-server")
        self.folder, self.port = Path(folder), port or free_port()
        self.name = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.name}"
        self.client = self._redis.Redis("127.0.0.1", self.port, password=password, protocol=2, retry=None)
        self._primary, self._output = primary, output
        self._options = [*QUICK, "--save", "", *options]
        self._options += ["--requirepass", password, "--masterauth", password] if password else []

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [PROGRAM, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder, *self._options]
        command += ["--replicaof", "127.0.0.1", str(self._primary.port)] if self._primary else []
        self.process = subprocess.Popen(command, stdout=self._output)
        try:
            until(self._is_ready)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def follow(self, primary):
        """Start again, as the replica of another server or, with None, of none."""
        self.stop()
        self._primary = primary
        self.__enter__()

    def is_idle(self):
        info = self.client.info("persistence")
        return not any(info[f] for f in ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress"))

    def catch_up(self):
        offset = self._primary.client.info("replication")["master_repl_offset"]
        until(lambda: self.client.info("replication")["slave_repl_offset"] >= offset)

    def _is_ready(self):
        assert self.process.poll() is None, "Redis did not start"
        try:
            info = self.client.info()
        except self._redis.ConnectionError:
            return False
        assert info["process_id"] == self.process.pid
        if not self._primary:
            return not info["loading"]
        if info["master_link_status"] != "up":
            return False
        return self.is_idle()


def contents(folder):
    """The raw bytes of a server's files, and what Redis itself loads from each snapshot among them."""
    found = []
    for path in sorted(Path(folder).rglob("*")):
        data = path.read_bytes() if path.is_file() else b""
        found.append(data)
        if data.startswith(b"REDIS"):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, "dump.rdb").write_bytes(data)
                with Server(scratch, "--rdbcompression", "no") as server:
                    server.client.save()
                found.append(Path(scratch, "dump.rdb").read_bytes())
    return b"\0".join(found)


@contextmanager
def start(folder):
    with ExitStack() as stack:
        primary = stack.enter_context(Server(Path(folder, "primary"), *PERSISTENT))
        replica = stack.enter_context(Server(Path(folder, "replica"), *PERSISTENT, primary=primary))

        def count_left(canaries):
            replica.catch_up()
            data = contents(primary.folder) + contents(replica.folder)
            return sum(text.encode() in data for text, _ in canaries)

        version = f"Redis {primary.client.info()['redis_version']}, with a replica"
        yield Store(primary.url, version, count_left, (primary, replica))
