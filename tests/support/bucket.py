"""SeaweedFS on loopback as an S3 server, and a proxy in front of it that misbehaves on demand."""

import http.client
import itertools
import json
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock

import pytest

from . import ROOT
from .stores import missing
from .stores.langgraph_postgres import wait_for

KEY, SECRET = "test-key", "test-secret"
GUEST = "guest"  # An access key that has only the rights which a bucket's policy gives.
_numbers = itertools.count()


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


def use(port, monkeypatch, **timing):
    """Point clients at this port, and shorten their waits."""
    from unghost.keyring.bucket.client import Bucket

    for name, value in environment(port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Bucket, "timing", Bucket.timing._replace(**timing))


class Server(NamedTuple):
    port: int
    s3: object

    def new_bucket(self, *, versioned=False, **options):
        self.s3.create_bucket(Bucket=(name := f"bucket-{next(_numbers)}"), **options)
        if versioned:
            self.set_versioning(name, "Enabled")
        return name

    def set_versioning(self, bucket, status):
        self.s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": status})

    def versions(self, bucket, prefix=""):
        """The content of every version of every object, by its key and its id."""
        pages = self.s3.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix)
        listed = [(each["Key"], each["VersionId"]) for page in pages for each in page.get("Versions", ())]
        return {(k, v): self.s3.get_object(Bucket=bucket, Key=k, VersionId=v)["Body"].read() for k, v in listed}


@contextmanager
def seaweedfs(folder):
    with starting_seaweedfs(folder) as when_ready:
        yield when_ready()


@contextmanager
def starting_seaweedfs(folder):
    """Start the server, and yield a function that waits until it takes writes and then returns it."""
    pytest.importorskip("boto3")
    with mock.patch.object(sys, "path", [str(ROOT / "deploy"), *sys.path]):
        import local_bucket
        import processes
    ports = dict(zip(local_bucket.PORTS, processes.free_ports(len(local_bucket.PORTS)), strict=True))
    try:
        command = local_bucket.command(folder, ports, KEY, SECRET)
    except processes.Problem:
        missing("SeaweedFS")
    users = json.loads((folder / "s3.json").read_text())["identities"]
    guest = {"name": GUEST, "credentials": [{"accessKey": GUEST, "secretKey": SECRET}], "actions": ["Read:nothing"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [*users, guest]}))
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:

        def when_ready():
            server = Server(ports["s3.port"], local_bucket.client(ports["s3.port"], KEY, SECRET))
            wait_for(lambda: local_bucket.takes_writes(server.s3))
            return server

        try:
            yield when_ready
        finally:
            process.kill()


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes

    def is_a(self, method, part):
        return self.method in method.split() and part in self.path


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


class Proxy:
    """`rule(request, forward)` gives the answer as a status, headers and a body, or None to hang up."""

    def __init__(self, port):
        self._target, self.requests, self.rule = port, [], lambda request, forward: forward(request)

    def forward(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self._target)) as connection:
            connection.request(request.method, request.path, request.body, request.headers)
            answer = connection.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()

    @contextmanager
    def following(self, rule):
        usual, self.rule = self.rule, rule
        try:
            yield
        finally:
            self.rule = usual

    def answering(self, method, part, answer):
        return self.following(lambda request, forward: answer if request.is_a(method, part) else forward(request))


@contextmanager
def proxied(port):
    proxy = Proxy(port)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def serve(self):
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("Content-Length", 0))))
            proxy.requests.append(request)
            if (answer := proxy.rule(request, proxy.forward)) is None:
                self.close_connection = True
                return
            status, headers, body = answer
            with suppress(OSError):
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    if name != "Transfer-Encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command != "HEAD" else b"")

        do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = serve

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        proxy.port = server.server_address[1]
        try:
            yield proxy
        finally:
            server.shutdown()


def replicating(proxy, rule="<Status>Enabled</Status><Filter><Prefix></Prefix></Filter>", bucket=""):
    """SeaweedFS has no replication, so the proxy answers for that."""
    body = f"<ReplicationConfiguration><Rule>{rule}</Rule></ReplicationConfiguration>"
    return proxy.answering("GET", f"{bucket}?replication", (200, {}, body.encode()))
