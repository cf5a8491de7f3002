"""mem0's configuration, and the back end for it. No `Memory` is made, since its LLM and embedder need API keys."""

import functools
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from unghost import documents, extras
from unghost.backends.mem0.adapter import LOCK, LocalMem0, Mem0
from unghost.backends.mem0.erasure import Parts
from unghost.backends.mem0.history import History
from unghost.backends.mem0.vectors import OtherCollection, QdrantCollection
from unghost.backends.urls import Location
from unghost.errors import BackendError, InvalidInput, translated

_LIMIT = 1 << 20
_TIMEOUT_SECONDS = 10
_SECRET = re.compile("key$|password|token|secret|auth|credential|header")

# Local Qdrant admits one client to a folder. A forked child must not use its parent's, hence the process id.
_clients: dict[tuple[int, Path], Any] = {}
_users: Counter[tuple[int, Path]] = Counter()


def connect(location: Location) -> Mem0:
    location.allow_only(["trust_history"])
    if (trust := location.option("trust_history")) not in (None, "yes", "no"):
        raise InvalidInput("trust_history must be yes or no.")
    config = _configuration(location.existing_path())
    embedder = functools.cache(lambda: _embedder(config))
    with LOCK, ExitStack() as owned:
        history = owned.enter_context(closing(_history(config)))
        client = owned.enter_context(_qdrant(config.vector_store.config)) if _is_qdrant(config) else None
        backend = _assemble(config, client, history, embedder, trust == "yes")
        backend.owned = owned.pop_all()
    return backend


def wrap(memory: Any, *, trust_history: bool = False) -> Mem0:
    """Return the back end for a `mem0.Memory` that this process has open. Closing it leaves the `Memory` open."""
    return translated("wrap the mem0 memory", _wrap, memory, trust_history)


def _wrap(memory: Any, trust_history: bool) -> Mem0:
    client = memory.vector_store.client if _is_qdrant(memory.config) else None
    with LOCK, ExitStack() as owned:
        history = owned.enter_context(closing(_history(memory.config)))
        backend = _assemble(memory.config, client, history, lambda: memory.embedding_model, trust_history, memory)
        backend.owned = owned.pop_all()
    return backend


def _assemble(
    config: Any, client: Any, history: History, embedder: Callable[[], Any], trust: bool, memory: Any = None
) -> Mem0:
    def embed(text: str) -> Any:
        return translated("embed the text", lambda: embedder().embed(text, "add"))

    settings = config.vector_store.config
    if client is None:
        stores = (memory.vector_store, memory.entity_store) if memory else _other_stores(config.vector_store)
        parts = Parts(
            OtherCollection(stores[0], history.live_ids, trust=trust), OtherCollection(stores[1]), history, trust
        )
        size = getattr(settings, "embedding_model_dims", None) or (config.embedder.config or {}).get("embedding_dims")
        return Mem0(parts, _identity(config.vector_store.provider, _address(settings)), size, embed)
    name, path = settings.collection_name, client.init_options.get("path")
    if not client.collection_exists(name):
        raise InvalidInput("The Qdrant collection that the mem0 configuration names does not exist.")
    local = path not in (None, ":memory:")
    memories, entities = (QdrantCollection(client, each, local=local) for each in (name, f"{name}_entities"))
    parts, size = Parts(memories, entities, history, trust), client.get_collection(name).config.params.vectors.size
    if not local:
        address = [client.init_options.get(option) for option in ("location", "url", "host", "port")]
        return Mem0(parts, _identity("qdrant", [*address, name]), size, embed)
    backend = LocalMem0(parts, _identity("qdrant", [str(Path(path).resolve()), name]), size, embed)
    backend.folder, backend.collection = Path(path).resolve(), name
    return backend


def _mem0(module: str) -> ModuleType:
    os.environ.setdefault("MEM0_TELEMETRY", "False")  # Read once, on import. Nothing here sends an event anyway.
    return extras.require(module, "mem0")


def _configuration(path: Path) -> Any:
    if not path.is_file():
        raise InvalidInput("The mem0 URL must name the JSON file that Memory.from_config takes.")
    with path.open("rb") as file:
        fields = documents.parse(file.read(_LIMIT + 1), "The mem0 configuration", _LIMIT)
    if not isinstance(fields, dict):
        raise InvalidInput("The mem0 configuration must be a JSON object.")
    if fields.get("graph_store"):
        raise InvalidInput("The mem0 configuration has a graph_store, from which unghost cannot forget.")
    model = _mem0("mem0.configs.base").MemoryConfig
    try:
        return model(**fields)
    except ValueError as error:  # Pydantic's message quotes its input, API keys included.
        wrong = {problem["loc"][0] for problem in getattr(error, "errors", list)() if problem["loc"]}
    sections = ", ".join(sorted(wrong & model.model_fields.keys())) or "it"
    raise InvalidInput(f"mem0 does not accept the configuration. Check {sections}.")


def _history(config: Any) -> History:
    """Open mem0's history database.

    mem0 always makes this file, so a missing one means that the real one is elsewhere.
    """
    path = Path(config.history_db_path)
    if path.is_file():
        with ExitStack() as opened:
            history = opened.enter_context(closing(History(path.resolve())))
            if history.has_table("history"):
                opened.pop_all()
                return history
    raise InvalidInput("mem0's history database is not there. Check history_db_path, or MEM0_DIR if that is not set.")


def _is_qdrant(config: Any) -> bool:
    return bool(config.vector_store.provider == "qdrant")


@contextmanager
def _qdrant(settings: Any) -> Iterator[Any]:
    """Yield a client for Qdrant's server, or the one that this process shares for a local folder.

    As in mem0, any setting for a server means a server, whatever `path` says.
    """
    remote = {option: getattr(settings, option) for option in ("api_key", "url") if getattr(settings, option)}
    remote |= {"host": settings.host, "port": settings.port} if settings.host and settings.port else {}
    remote |= {} if getattr(settings, "https", None) is None else {"https": settings.https}
    if remote:
        with closing(_client(**remote, timeout=_TIMEOUT_SECONDS, check_compatibility=False)) as client:
            yield client
        return
    key = os.getpid(), Path(settings.path).resolve()
    if not _users[key]:
        _clients[key] = _open_folder(key[1])
    _users[key] += 1
    try:
        yield _clients[key]
    finally:
        _users[key] -= 1
        if not _users[key]:
            _clients.pop(key).close()


def _open_folder(folder: Path) -> Any:
    if not (folder / "meta.json").is_file():  # Qdrant would make a new, empty store.
        raise InvalidInput("The Qdrant folder that the mem0 configuration names does not exist.")
    with suppress(RuntimeError):  # Which is how Qdrant reports its lock, with the path.
        return _client(path=str(folder), force_disable_check_same_thread=True)
    raise BackendError(
        "Another client has mem0's Qdrant folder open, and local Qdrant admits one. Stop it, or guard its "
        "Memory from inside with unghost.backends.mem0.wrap."
    )


def _client(**options: Any) -> Any:
    return extras.require("qdrant_client", "mem0").QdrantClient(**options)


def _other_stores(store: Any) -> tuple[Any, Any]:
    settings = store.config.model_dump()
    served = settings.get("host") or settings.get("api_key")
    if settings.get("path") and not served and not Path(settings["path"]).exists():
        raise InvalidInput("The vector store's folder that the mem0 configuration names does not exist.")
    name_entities = _mem0("mem0.memory.main")._entity_collection_name  # noqa: SLF001
    entities = name_entities(store.provider, settings["collection_name"])
    create = _mem0("mem0.utils.factory").VectorStoreFactory.create
    return create(store.provider, settings), create(store.provider, settings | {"collection_name": entities})


def _embedder(config: Any) -> Any:
    factory = _mem0("mem0.utils.factory").EmbedderFactory
    return factory.create(config.embedder.provider, config.embedder.config, config.vector_store.config)


def _address(settings: Any) -> dict[str, Any]:
    """Return the settings that say where a store is, without secrets. A new password must not make it another store."""
    plain = {name: value for name, value in settings if isinstance(value, str | int) and not _SECRET.search(name)}
    return {name: re.sub(r"//.*@|password=[^\s&]*", "", str(value)) for name, value in plain.items()}


def _identity(provider: str, address: Any) -> str:
    return f"mem0:{provider}:{hashlib.sha256(json.dumps(address, sort_keys=True).encode()).hexdigest()}"
