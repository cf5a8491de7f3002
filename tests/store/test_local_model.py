"""The real all-MiniLM-L6-v2. Downloads are tested against a hub on loopback that serves its files."""

import hashlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import unghost
from unghost.store.search import local_model

from support import copy_of, everything_in, exists, exit_code, posix_only, start_child
from support.reader import recoverable

TEXTS = ["She is allergic to peanuts.", "He drives an old red truck to work, and parks it behind the mill.", "", "東京"]


@pytest.fixture(scope="module")
def embed():
    try:
        return local_model.load(None)
    except unghost.Error as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def files(embed):
    return {name: local_model._from_hub(name).read_bytes() for name in local_model.SHA256}


@pytest.fixture
def folder(files, tmp_path):
    (tmp_path / "model" / "onnx").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "model" / name).write_bytes(content)
    return tmp_path / "model"


def test_rows_have_unit_length_and_follow_meaning(embed):
    vectors = embed(TEXTS)
    assert (vectors.shape, vectors.dtype) == ((4, 384), np.float32)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert (embed(["food to avoid", "which vehicle?"]) @ vectors.T).argmax(axis=1).tolist() == [0, 1]
    assert embed([]).shape == (0, 384)


def test_vectors_stay_what_users_have_stored(embed):
    """From the unquantised model with mean pooling. The margin is for quantising, which varies with the processor."""
    expected = [-0.009, 0.001, 0.047, 0.042, -0.043, 0.033, 0.043, 0.072, -0.047, 0.018, -0.013, -0.05]
    assert np.abs(embed(TEXTS[:1])[0, : len(expected)] - expected).max() < 0.025


def test_find_by_meaning_then_forget(folder, home):
    def found(memory, query):
        return [hit.value for hit in memory.search(query)]

    with unghost.open(home, embed="local") as memory:
        memory.write("a", TEXTS[0], subjects=["alice"])
        memory.write("b", TEXTS[1], subjects=["bob"])
        assert found(memory, "food to avoid") == TEXTS[:2]
        assert found(memory, "which vehicle?") == TEXTS[1::-1]
        earlier = copy_of(home / "data")
        assert memory.forget_subject("alice").status == "erased"
        assert found(memory, "food to avoid") == [TEXTS[1]]
    assert recoverable(earlier, home / "keys") == [TEXTS[1]]
    # The same model from a folder is not a changed model.
    with unghost.open(home, embed=folder) as memory:
        assert found(memory, "food to avoid") == [TEXTS[1]]


def test_a_misspelt_model_makes_no_home(home):
    with pytest.raises(unghost.InvalidInput, match='"local"'):
        unghost.open(home, embed="locale")
    assert not exists(home)


def test_a_vector_owes_nothing_to_its_neighbours(embed):
    alone = np.vstack([embed([text]) for text in TEXTS])
    assert np.array_equal(embed(TEXTS), alone)
    assert np.array_equal(embed(TEXTS[::-1]), alone[::-1])


def test_a_long_text_counts_up_to_its_256th_token(embed):
    inside, outside = "red " * 253, "red " * 254
    assert not np.array_equal(*embed([inside + "cat", inside + "dog"]))
    assert np.array_equal(*embed([outside + "cat", outside + "dog " * 1_000_000]))


def test_odd_characters_are_skipped(embed):
    assert np.array_equal(*embed(["red\ud800 \0truck", "red truck"]))


def test_threads_share_it(embed):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(embed, [TEXTS] * 8))
    assert all(np.array_equal(result, results[0]) for result in results)
    assert np.array_equal(results[0], embed(TEXTS))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_in_the_middle_of_a_call(embed):
    expected, done = embed(TEXTS), threading.Event()

    def busy():
        while not done.is_set():
            embed(TEXTS)

    def child():
        signal.alarm(60)
        assert np.array_equal(embed(TEXTS), expected)

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(busy)
        embed(TEXTS)
        pid = start_child(child)
        done.set()
        working.result()
    assert exit_code(pid) == 0


def test_a_folder_gives_the_same_vectors_without_the_hub_client(embed, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (folder / "onnx" / "model.onnx").write_text("the quantised one is preferred")
    assert np.array_equal(local_model.load(folder)(TEXTS), embed(TEXTS))
    (folder / local_model.MODEL).rename(folder / "model_quantized.onnx")
    assert np.array_equal(local_model.load(folder)(TEXTS), embed(TEXTS))


@pytest.mark.parametrize("name", local_model.SHA256)
def test_a_wrong_folder(folder, name, capfd):
    with pytest.raises(unghost.InvalidInput, match="no model folder"):
        local_model.load(folder / name)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(unghost.InvalidInput, match="do not load"):
        local_model.load(folder)
    (folder / name).unlink()
    with pytest.raises(unghost.InvalidInput, match=r"needs tokenizer\.json and one of"):
        local_model.load(folder)
    assert capfd.readouterr().out == ""


def test_a_failure_of_the_model_does_not_quote_the_text(folder, capfd):
    tokenizer = folder / local_model.TOKENIZER
    before, after = b'"truck": 4744', b'"truck": 98765'
    assert before in tokenizer.read_bytes()
    tokenizer.write_bytes(tokenizer.read_bytes().replace(before, after))
    with pytest.raises(unghost.Error, match="failed on a text") as raised:
        local_model.load(folder)(["truck"])
    assert "98765" not in everything_in(raised.value) + "".join(capfd.readouterr())


@pytest.mark.parametrize("package", ["onnxruntime", "tokenizers", "huggingface_hub"])
def test_a_missing_package_names_the_extra(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(unghost.MissingExtra, match="'local'"):
        local_model.load(None)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, str(self.headers).lower()))
        content = self.server.files.get(
            self.path.removeprefix(f"/{local_model.REPOSITORY}/resolve/{local_model.REVISION}/"), b""
        )
        self.send_response(200 if content else 403)
        self.send_header("X-Repo-Commit", local_model.REVISION)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests = dict(files), []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


NEW_USER = """
import sys, huggingface_hub.constants, unghost
from unghost.store.search import local_model as local
try:
    assert local.load(None)(["text"]).shape == (1, 384)
except unghost.Error as error:
    sys.exit(str(error))
assert "torch" not in sys.modules
"""


@pytest.fixture
def new_user(hub, tmp_path):
    """Loads the model in a process with its own home folder, which imported the hub's client first."""
    ours = ("HF_", "ORT_", "XDG_", "HUGGING")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "HOME": str(tmp_path),
        "HF_HOME": str(tmp_path / "hf"),
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_TOKEN": "hf_not_for_this",
        "AI_AGENT": "reported-by-telemetry",
        "no_proxy": "127.0.0.1",
        "TQDM_POSITION": "-1",  # Draws the bar without a terminal.
    }
    return lambda: subprocess.run([sys.executable, "-c", NEW_USER], env=environment, capture_output=True, text=True)


def test_it_is_downloaded_once_and_again_if_damaged(new_user, hub, tmp_path):
    first = new_user()
    assert (first.returncode, first.stdout) == (0, ""), first.stderr
    assert "100%" in first.stderr
    assert {path.split(f"{local_model.REVISION}/")[-1] for path, _ in hub.requests} == set(local_model.SHA256)
    assert not [headers for _, headers in hub.requests if "agent/" in headers or "authorization" in headers]
    # Nothing else is written, such as the device id of ONNX Runtime's telemetry.
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]

    hub.requests.clear()
    second = new_user()
    assert (second.returncode, second.stdout, hub.requests) == (0, "", [])

    (cached,) = tmp_path.rglob(local_model.TOKENIZER)
    cached.write_text("{}")
    assert new_user().returncode == 0
    assert cached.read_bytes() == hub.files[local_model.TOKENIZER]


@pytest.mark.parametrize(("served", "message"), [(b"", "could not be downloaded"), (b"{}", "SHA-256 differs")])
def test_a_failed_or_changed_download_names_the_folder_option(new_user, hub, served, message):
    hub.files[local_model.TOKENIZER] = served
    ran = new_user()
    assert (ran.returncode, ran.stdout) == (1, "")
    assert message in ran.stderr
    assert "into a folder" in ran.stderr
    assert "Traceback" not in ran.stderr
