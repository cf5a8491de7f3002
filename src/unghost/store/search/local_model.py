"""The built-in embedder: all-MiniLM-L6-v2 through ONNX Runtime, from the Hugging Face cache or from a folder."""

import hashlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unghost.errors import Error, InvalidInput
from unghost.extras import require

# Stored vectors are only comparable with those of the same model, so these never change.
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
TOKENIZER = "tokenizer.json"
MODEL = "onnx/model_quantized.onnx"
SHA256 = {
    TOKENIZER: "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
    MODEL: "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
}
# The pinned file comes first, so that a copy of the whole repository gives the same vectors as "local".
MODEL_NAMES = (MODEL, "model_quantized.onnx", "onnx/model.onnx", "model.onnx")

MAX_TOKENS = 256
# Far more than those tokens need. It saves tokenising a megabyte that would be thrown away.
MAX_CHARACTERS = 16_384
MAX_THREADS = 8

_FOLDER_ADVICE = (
    f"To work without a download, copy {TOKENIZER} and {MODEL} from https://huggingface.co/{REPOSITORY} "
    'into a folder, and give its path as `embed` in place of "local".'
)

Vectors = NDArray[np.float32]


def load(folder: Path | None) -> Callable[[list[str]], Vectors]:
    """A function from texts to rows of unit length. With no folder, the model is downloaded unless it is cached."""
    if folder is not None:
        return _Embedder(*_in_folder(folder))
    # A missing package should be reported before the download, not after it.
    _runtime()
    require("tokenizers", "local")
    return _Embedder(_from_hub(TOKENIZER), _from_hub(MODEL))


class _Embedder:
    def __init__(self, tokenizer: Path, model: Path) -> None:
        self._files = tokenizer, model
        self._by_process: dict[int, _Model] = {}
        self._model()

    def _model(self) -> "_Model":
        """A child of a fork loads its own, since another thread may have held a lock inside its parent's."""
        pid = os.getpid()
        if pid not in self._by_process:
            self._by_process[pid] = _Model(*self._files)
        return self._by_process[pid]

    def __call__(self, texts: list[str]) -> Vectors:
        # Never a batch: a quantised model scales by the range of its whole input, so one text would shift another's
        # vector, and leave a trace there that outlives its forget. On a processor a batch is no faster either.
        model = self._model()
        threads = min(len(texts), os.cpu_count() or 1, MAX_THREADS)
        if threads < 2:
            rows = [model.embed(text) for text in texts]
        else:
            with ThreadPoolExecutor(threads) as pool:
                rows = list(pool.map(model.embed, texts))
        return np.array(rows, dtype=np.float32).reshape(len(texts), model.dimension)


class _Model:
    def __init__(self, tokenizer: Path, model: Path) -> None:
        runtime, tokenizers = _runtime(), require("tokenizers", "local")
        self._truncation = tokenizers.Truncation(MAX_TOKENS)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer)).compile()
            self._session = _session(runtime, model)
            self._inputs = [given.name for given in self._session.get_inputs()]
            (self.dimension,) = self._pooled("probe").shape
        except Exception as error:  # The two libraries' errors share no narrower base.
            raise InvalidInput(
                f"{tokenizer} and {model} do not load as a tokenizer and a text embedding model."
            ) from error

    def embed(self, text: str) -> Vectors:
        try:
            return self._pooled(text)
        except Exception as error:  # noqa: BLE001
            kind = type(error).__name__
        # Raised out here so that it has no link to the library's message, which may quote the text or its tokens.
        raise Error(f"The embedding model failed on a text ({kind}).")

    def _pooled(self, text: str) -> Vectors:
        # A lone surrogate, as from a command line in another encoding, is not text to the tokenizer.
        start = text[:MAX_CHARACTERS].encode(errors="ignore").decode()
        ids = np.array([self._tokenizer.encode(start, padding=None, truncation=self._truncation).ids], dtype=np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        (tokens,) = self._session.run(None, {name: known[name] for name in self._inputs})[0]
        mean: Vectors = tokens.mean(axis=0)
        return mean / np.linalg.norm(mean)


def _runtime() -> ModuleType:
    # Only the variable stops the event that is sent at start-up, and only the call helps once it has started.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = require("onnxruntime", "local")
    runtime.disable_telemetry_events()
    return runtime


def _session(runtime: ModuleType, model: Path) -> Any:
    options = runtime.SessionOptions()
    # No pool of its own: its threads spin while idle, and a fork leaves them behind. Texts run side by side instead.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # Fatal only, since an error's log line may quote tokens.
    # A fallback would print to stdout.
    return runtime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _in_folder(folder: Path) -> tuple[Path, Path]:
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    if not os.path.isdir(folder):
        raise InvalidInput(f'There is no model folder at {folder}. For the built-in model, `embed` is "local".')
    models = [folder / name for name in MODEL_NAMES if os.path.isfile(folder / name)]
    if not models or not os.path.isfile(folder / TOKENIZER):
        raise InvalidInput(f"The model folder {folder} needs {TOKENIZER} and one of {', '.join(MODEL_NAMES)}.")
    return folder / TOKENIZER, models[0]


def _from_hub(name: str) -> Path:
    hub = require("huggingface_hub", "local")
    cached = hub.try_to_load_from_cache(REPOSITORY, name, revision=REVISION)
    if isinstance(cached, str) and _is_pinned(Path(cached), name):
        return Path(cached)
    path = _download(hub, name, again=cached is not None)
    if not _is_pinned(path, name):
        raise Error(
            f"The downloaded {name} is not the file that unghost expects: its SHA-256 differs. {_FOLDER_ADVICE}"
        )
    return path


def _download(hub: ModuleType, name: str, *, again: bool) -> Path:
    # The variable of this name is read once, at an import that may have happened long ago.
    hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    if sys.stderr:  # Without one, print would use stdout, which may belong to MCP.
        print(f"unghost: downloading {name} of {REPOSITORY}", file=sys.stderr)
    try:
        return Path(hub.hf_hub_download(REPOSITORY, name, revision=REVISION, token=False, force_download=again))
    except Exception as error:  # From the HTTP client, the Xet client or the disk.
        raise Error(f"The local model could not be downloaded ({type(error).__name__}). {_FOLDER_ADVICE}") from error


def _is_pinned(path: Path, name: str) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == SHA256[name]
    except OSError:
        return False
