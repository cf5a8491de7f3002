"""mem0 on a local Qdrant folder. Its embedder hashes the text, and its LLM says what a test tells it to.

The configuration names a loopback server that embeds in the same way, for a back end that reads it.
"""

import atexit
import hashlib
import json
import os
import shutil
import sqlite3
import struct
import tempfile
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

from support.stores import Store, copy_of

# mem0 reads these once, and writes to its folder as soon as it is imported.
os.environ.update(MEM0_DIR=tempfile.mkdtemp(prefix="mem0-home-"), MEM0_TELEMETRY="False")
atexit.register(shutil.rmtree, os.environ["MEM0_DIR"], ignore_errors=True)

API_KEY = "sk-test-4f1c9a-never-to-be-shown"


def embed(text, dimensions):
    seed = int.from_bytes(hashlib.sha256(text.encode()).digest())
    return np.random.default_rng(seed).normal(size=dimensions).tolist()


class _Embedder(BaseHTTPRequestHandler):
    def do_POST(self):
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
        self.server.calls.append(texts)
        rows = [{"index": i, "embedding": embed(text, self.server.dimensions)} for i, text in enumerate(texts)]
        body = json.dumps({"data": rows}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def _embedder(dimensions):
    with HTTPServer(("127.0.0.1", 0), _Embedder) as server:
        server.calls, server.dimensions = [], dimensions
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def application(config):
    """mem0 as its users run it. While it is open, nothing else can open a local Qdrant folder."""
    mem0, size = pytest.importorskip("mem0"), config["embedder"]["config"]["embedding_dims"]
    embedder = SimpleNamespace(
        embed=lambda text, memory_action=None: embed(text, size),
        embed_batch=lambda texts, memory_action=None: [embed(text, size) for text in texts],
    )
    with (
        patch("mem0.memory.main.EmbedderFactory.create", return_value=embedder),
        patch("mem0.memory.main.LlmFactory.create", return_value=SimpleNamespace()),
    ):
        memory = mem0.Memory.from_config(json.loads(json.dumps(config)))
    try:
        yield memory
    finally:
        memory.close()
        if config["vector_store"]["provider"] == "qdrant":
            memory.vector_store.client.close()


def converse(app, said, memories=(), user="alice", entities=(), **options):
    """Run mem0's own `add`, with an LLM that infers these memories from what was said. Returns their ids."""
    app.llm.generate_response = lambda **_: json.dumps({"memory": [{"text": text} for text in memories]})
    found = [[("PROPER", entity) for entity in entities]] * len(memories)
    with patch("mem0.memory.main.extract_entities_batch", return_value=found):  # It would need spaCy's model.
        added = app.add([{"role": "user", "content": text} for text in said], user_id=user, **options)
    return [row["id"] for row in added["results"]]


def _configuration(data, dimensions, provider, client):
    vectors = {"path": str(data / provider), "collection_name": "mem0"}
    vectors |= {"embedding_model_dims": dimensions} if provider == "qdrant" else {}
    return {
        "vector_store": {"provider": provider, "config": vectors},
        "embedder": {"provider": "openai", "config": {**client, "embedding_dims": dimensions}},
        "llm": {"provider": "openai", "config": client},
        "history_db_path": str(data / "history.db"),
    }


def _set_up(data, dimensions, provider):
    with application(_configuration(data, dimensions, provider, {})):
        pass


@contextmanager
def start(folder, dimensions=32, provider="qdrant"):
    data = copy_of(_set_up, folder / "data", dimensions, provider)
    with _embedder(dimensions) as server:
        client = {"api_key": API_KEY, "openai_base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        config = _configuration(data, dimensions, provider, client)
        (path := folder / "mem0.json").write_text(json.dumps(config))
        yield Store(
            f"mem0://{path}",
            f"mem0 {version('mem0ai')}, on local Qdrant {version('qdrant-client')}",
            partial(count_left, data),
            SimpleNamespace(config=config, path=path, data=data, calls=server.calls, app=partial(application, config)),
        )


def count_left(data, canaries):
    """From the history's rows, and from the bytes of every file."""
    with closing(sqlite3.connect(data / "history.db")) as db:
        rows = {text for row in db.execute("SELECT old_memory, new_memory FROM history") for text in row}
    raw = b"".join(path.read_bytes() for path in data.rglob("*") if path.is_file())
    everyone = b"\0".join(text.encode() for text, _ in canaries)
    return sum(text in rows or any(sign in raw for sign in _signs(text, value, everyone)) for text, value in canaries)


def _signs(text, value, everyone):
    raw = text.encode()
    yield raw
    yield hashlib.md5(raw).hexdigest().encode()
    # A long text is split over pages. An end of it counts unless another canary ends the same way.
    yield from (end for end in (raw[:64], raw[-64:]) if everyone.count(end) == raw.count(end))
    if isinstance(value, dict):
        vector = np.array(value["vector"], dtype=np.float32)
        unit = (vector / np.linalg.norm(vector)).tolist()
        for run in (unit[:4], unit[-4:]):
            yield b"G".join(struct.pack(">d", number) for number in run)  # As pickle writes floats.
