import shutil
import socket
import struct
import subprocess
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from unghost.backends.redis.adapter import _followers
from unghost.backends.redis.node import Node
from unghost.backends.redis.residue import _works_in
from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput
from unghost.guard.guard import Guard
from unghost.scan.scanner import scan

from support.stores import missing
from support.stores.redis import PERSISTENT, Server, contents, free_port, start, until

SECRET, KEPT = "Alice lives in Tromsø, in Tromsø, in Tromsø", "Bob would like to stay in the store"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("redis"), *PERSISTENT) as server:
        yield server


@pytest.fixture
def client(shared):
    shared.client.flushall()
    return shared.client


@pytest.fixture
def backend(shared, client):
    with closing(connect(shared.url)) as backend:
        yield backend


@pytest.fixture
def pair(tmp_path):
    with start(tmp_path) as store:
        primary, replica = store.handles
        primary.client.mset({"alice:home-address": SECRET, "bob:note": KEPT})
        replica.catch_up()
        yield store


def forget(url, home):
    with closing(connect(url)) as backend, Guard(backend, home=home / "guard", backups=[]) as guard:
        receipt = guard.forget("home-address", namespace="alice", purge=True)
    return receipt.status, {signal.code for signal in receipt.signals}


@pytest.mark.parametrize("value", ["", "0", "é\r\n", b"\xff\x00", {"a": "", "b": "1"}, ["x", "x"], {"x", "y"}])
def test_a_write_replaces_the_value_and_keeps_the_expiry(backend, client, value):
    client.rpush("a:b:k", "old")
    client.expire("a:b:k", 1000)
    backend.write("k", value, namespace=("a", "b"))
    assert backend.read("k", namespace=("a", "b")) == value
    assert 0 < client.ttl("a:b:k") <= 1000
    backend.write("new", value)
    assert client.ttl("new") == -1


@pytest.mark.parametrize("value", [None, 0, False, {}, [], {"a": 1}, [["nested"]]])
def test_a_value_that_would_not_read_back_is_refused(backend, client, value):
    client.set("k", KEPT)
    with pytest.raises(InvalidInput):
        backend.write("k", value)
    assert backend.read("k") == KEPT


def test_a_read_renews_nothing_and_an_expired_key_misses(backend, client):
    client.set("live", KEPT, ex=1000)
    client.set("expired", SECRET, pxat=1)
    before = client.pexpiretime("live")
    assert (backend.read("live"), backend.read("expired")) == (KEPT, None)
    assert client.pexpiretime("live") == before


def test_every_type_is_read_and_traced(backend, client):
    vector = [number / 8 for number in range(-4, 5)]
    client.hset("hash", mapping={"text": "in a hash", "embedding": struct.pack("<9f", *vector)})
    client.rpush("list", "in a list")
    client.sadd("set", "in a set")
    client.zadd("zset", {"in a zset": 2})
    client.execute_command("XADD", "stream", "1-1", "f", "in a stream", "f", "twice")
    client.set("binary", b"\x80\x04\x95in a binary\x94.")
    for kind in ("hash", "list", "set", "zset", "stream", "binary"):
        assert backend.traces(kind, ()).texts == [f"in a {kind}", *(["twice"] if kind == "stream" else [])]
    assert backend.traces("hash", ()).vectors == [vector]
    assert backend.read("zset") == [("in a zset", 2.0)]
    assert backend.read("stream") == [{"id": "1-1", "fields": [{"f": "in a stream"}, {"f": "twice"}]}]
    client.xdel("stream", "1-1")
    assert (backend.read("stream"), backend.remains("stream", ())) == ([], ["key"])


def test_keys_match_whole_labels_as_text(backend, client):
    labels = ["a_b", "a-b", "%", "*", "?", "[a]", "a", "a\\", "a'", "acme", "acme-corp"]
    client.mset({f"{label}{rest}": "v" for label in labels for rest in ("", ":k", ":below:k")})
    for label in labels:
        assert backend.keys((label,)) == [((label, "below"), "k"), ((label,), "k")]
    with pytest.raises(InvalidInput):
        backend.keys(("a:below",))


def test_every_key_has_one_name_that_leads_back_to_it(backend, client):
    assert backend.canonical("a:b:c", ()) == backend.canonical("b:c", ("a",)) == (("a", "b"), "c")
    client.mset(dict.fromkeys([b"a:", b"a::b", b"a:b:", b"a:\xff", b"a:\n", b":a", b"kept"], "v"))
    names = backend.keys(("a",))
    assert all(key and all(labels) and backend.canonical(key, labels) == (labels, key) for labels, key in names)
    backend.forget_many(names)
    assert sorted(client.keys()) == [b":a", b"kept"]


def test_a_big_namespace_is_forgotten_to_the_end_and_only_in_its_database(shared, backend, client):
    client.mset({"alice2:0": KEPT, **{f"alice:{number}": "v" for number in range(1001)}})
    with closing(connect(f"{shared.url}/2")) as other:
        other.write("alice:0", "in another database")
        assert other.identity != backend.identity
    names = backend.keys(("alice",))
    assert len(names) == 1001
    backend.forget_many(names)
    live = {text for traces in backend.live_traces() for text in traces.texts}
    assert live == {"alice2:0", KEPT, "alice:0", "in another database"}


def test_a_purge_clears_every_node_of_a_chain(pair, tmp_path):
    primary, replica = pair.handles
    with Server(tmp_path / "chained", primary=replica) as chained, closing(connect(pair.url)) as backend:
        servers = (primary, replica, chained)
        for server in servers:
            until(server.is_idle)  # A full sync's child can outlast the sync.
            server.client.save()
        until(lambda: all(each.lag_ms == 0 for each in backend.replicas()))
        assert [each.name for each in backend.replicas()] == [replica.name, chained.name]
        for files in (backend.files(), *(each.files for each in backend.replicas())):
            assert scan(files, [SECRET]).hits
        assert pair.count_left([(SECRET, SECRET)]) == 1
        assert forget(pair.url, tmp_path) == ("erased", set())
        for server in servers:
            data = contents(server.folder)
            assert (SECRET.encode() in data, b"home-address" in data, KEPT.encode() in data) == (False, False, True)
        assert not (chained.folder / "appendonlydir").exists()


def replayed(server):
    """All of the backlog, as any client can have it by posing as a replica that resumes."""
    info = server.client.info("replication")
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as link, link.makefile("rb") as stream:
        link.sendall(f"PSYNC {info['master_replid']} {info['repl_backlog_first_byte_offset']}\r\n".encode())
        assert stream.readline().startswith(b"+CONTINUE")
        data = stream.read(info["repl_backlog_histlen"])
    until(lambda: server.client.info("replication")["connected_slaves"] == info["connected_slaves"])
    return data


def test_a_purge_clears_the_replication_backlog_and_keeps_its_size(pair):
    primary, replica = pair.handles
    for server in pair.handles:
        server.client.config_set("repl-backlog-size", 20_000_000)
    primary.client.mset({f"filler:{number}": "x" * 5000 for number in range(1000)})
    primary.client.set("alice:last", SECRET)
    with closing(connect(pair.url)) as backend:
        backend.forget_many(backend.keys(("alice",)))
        replica.catch_up()
        assert [replayed(server).count(SECRET.encode()) for server in pair.handles] == [2, 2]
        backend.purge()
    for server in pair.handles:
        assert not any(text in replayed(server) for text in (SECRET.encode(), b"alice"))
        assert server.client.config_get("repl-backlog-size") == {"repl-backlog-size": "20000000"}
        assert server.client.dbsize() == 1001
    assert primary.client.info("stats")["sync_full"] == 1


def test_a_backlog_that_cannot_be_cleared_is_not_erased(pair, tmp_path):
    for server in pair.handles:
        server.client.execute_command("ACL", "SETUSER", "default", "-config|set")
    assert forget(pair.url, tmp_path)[0] == "ghost"
    assert SECRET.encode() in replayed(pair.handles[0])


def test_a_purge_does_not_evict_a_bystander_from_a_full_server(pair):
    primary, _ = pair.handles
    primary.client.mset({f"filler:{number}": "x" * 1000 for number in range(100)})
    with closing(connect(pair.url)) as backend:
        backend.forget("alice:home-address")
        primary.client.config_set("maxmemory-policy", "allkeys-random")
        primary.client.config_set("maxmemory", primary.client.info("memory")["used_memory"] + 60_000)
        with pytest.raises(BackendError, match="evict"):
            backend.purge()
    assert primary.client.dbsize() == 101


def test_a_lagging_replica_answers_stale_and_holds_up_the_purge(pair):
    _, replica = pair.handles
    with closing(connect(f"{pair.url}?purge_timeout=0.2")) as hasty, closing(connect(pair.url)) as backend:
        replica.client.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
        backend.forget("alice:home-address")
        [behind] = backend.replicas()
        assert (behind.read("home-address", namespace=("alice",)), behind.applied()) == (SECRET, False)
        assert behind.lag_ms is None
        with pytest.raises(BackendError, match="catch up"):
            hasty.purge()
        threading.Timer(0.3, replica.client.client_unpause).start()
        backend.purge()
        assert (behind.read("alice:home-address"), behind.applied()) == (None, True)
    assert pair.count_left([(SECRET, SECRET)]) == 0


def test_a_declared_replica_is_listed_once_and_is_down_when_it_is_stopped_or_promoted(pair):
    primary, replica = pair.handles
    with closing(connect(f"{pair.url}?replica={replica.name}")) as backend:
        assert [each.read is None for each in backend.replicas()] == [False]
        for lose in (lambda: replica.client.replicaof("NO", "ONE"), replica.stop):
            lose()
            until(lambda: not primary.client.info()["connected_slaves"])
            assert [(each.name, each.read) for each in backend.replicas()] == [(replica.name, None)]
            with pytest.raises(BackendError, match=replica.name):
                backend.purge()


def test_another_machines_loopback_replica_is_not_looked_for_here():
    info = {"connected_slaves": "1", "slave0": "ip=127.0.0.1,port=7000,state=online,offset=1,lag=0"}
    remote = type("Remote", (), {"host": "redis.invalid"})
    assert list(_followers(remote, info)) == [("redis.invalid", 7000)]


def slow_saves(server, microseconds):
    server.client.config_set("rdb-key-save-delay", microseconds)


def test_a_save_from_before_the_forget_is_not_taken_for_the_purge(tmp_path):
    with Server(tmp_path, "--save", "3600 1") as server, closing(connect(server.url)) as backend:
        server.client.mset({"k": SECRET, "kept": KEPT})
        slow_saves(server, 200_000)
        server.client.bgsave()
        slow_saves(server, 0)
        backend.forget("k")
        backend.purge()
        assert [text.encode() in contents(tmp_path) for text in (SECRET, KEPT)] == [False, True]


def test_a_killed_purge_loses_nothing_and_the_next_removes_its_leftovers(tmp_path):
    psutil = pytest.importorskip("psutil")
    with Server(tmp_path, *PERSISTENT) as server, closing(connect(f"{server.url}?purge_timeout=0.3")) as backend:
        server.client.set("kept", KEPT)
        slow_saves(server, 20_000_000)
        with pytest.raises(BackendError, match="to finish"):
            backend.purge()
        until(lambda: list(tmp_path.glob("temp-*")))
        [child] = psutil.Process(server.process.pid).children()
        server.stop()
        child.kill()
    [leftover] = tmp_path.glob("temp-*")
    # Named after a process that is surely gone: nobody may have reaped the child yet.
    leftover = leftover.rename(tmp_path / f"temp-rewriteaof-{server.process.pid}.aof")
    with Server(tmp_path, *PERSISTENT) as server, closing(connect(server.url)) as backend:
        assert backend.read("kept") == KEPT
        assert leftover in backend.files()
        backend.purge()
        assert not leftover.exists()


def test_a_save_that_fails_is_an_error(tmp_path):
    with Server(tmp_path, "--save", "3600 1") as server, closing(connect(server.url)) as backend:
        (tmp_path / "dump.rdb").mkdir()
        with pytest.raises(BackendError, match="BGSAVE failed"):
            backend.purge()


def test_only_its_own_files_are_listed_and_one_that_is_no_longer_used_is_purged(tmp_path):
    (tmp_path / "notes.txt").write_text(KEPT)
    (tmp_path / "other.rdb").write_text(KEPT)
    with Server(tmp_path, "--appendonly", "yes", "--logfile", "log") as server, closing(connect(server.url)) as backend:
        server.client.set("k", SECRET)
        server.client.config_set("appendonly", "no")
        assert {path.name.split(".")[0] for path in backend.files()} == {"appendonly", "log"}
        backend.forget("k")
        assert scan(backend.files(), [SECRET]).hits
        backend.purge()
        assert scan(backend.files(), [SECRET]).clean
    assert (tmp_path / "other.rdb").read_text() == KEPT


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="Only Linux has it.")
def test_a_log_in_shared_memory_is_scanned_and_our_own_output_is_not(tmp_path):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as log:
        for name, listed in ((log.name, [Path(log.name)]), ("/dev/stdout", [])):
            with Server(tmp_path, "--logfile", name) as server, closing(connect(server.url)) as backend:
                assert backend.files() == listed


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="Only Linux has it.")
@pytest.mark.parametrize("name", ["", "/dev/stdout", "/dev/fd/1"])
def test_a_log_that_was_redirected_to_a_file_is_scanned(tmp_path, name):
    with (tmp_path / "out").open("w") as out:
        server = Server(tmp_path / "data", "--logfile", name, output=out)
        with server, closing(connect(server.url)) as backend:
            assert backend.files() == [tmp_path / "out"]


def test_the_slow_log_is_scanned_and_cleared(backend, client):
    client.config_set("slowlog-log-slower-than", 0)
    client.set("k", SECRET)
    client.config_set("slowlog-log-slower-than", -1)
    backend.forget("k")
    assert scan([source for source in backend.files() if isinstance(source, bytes)], [SECRET]).hits
    backend.purge()
    assert client.slowlog_len() == 0


@pytest.mark.parametrize("denied", ["-slowlog", "-slowlog|reset"])
@pytest.mark.parametrize("options", [PERSISTENT, ("--repl-diskless-load", "swapdb")])
def test_a_replicas_slow_log_that_cannot_be_read_or_cleared_is_not_erased(tmp_path, denied, options):
    with Server(tmp_path / "a", *PERSISTENT) as primary, Server(tmp_path / "b", *options, primary=primary) as replica:
        replica.client.config_set("slowlog-log-slower-than", 0)
        primary.client.set("alice:home-address", SECRET)
        until(lambda: replica.client.exists("alice:home-address"))
        replica.client.config_set("slowlog-log-slower-than", -1)
        replica.client.execute_command("ACL", "SETUSER", "default", denied)
        assert forget(primary.url, tmp_path)[0] != "erased"


def test_a_busy_server_is_not_taken_for_one_that_refuses(tmp_path):
    with Server(tmp_path, "--lua-time-limit", "1") as server, closing(Node("127.0.0.1", server.port, {})) as node:
        assert node.call_if_allowed("CONFIG", "NOTHING") is node.call_if_allowed("NOTHING") is None
        with socket.create_connection(("127.0.0.1", server.port)) as link:
            link.sendall(b'EVAL "while true do end" 0\r\n')
            with pytest.raises(pytest.importorskip("redis").ResponseError, match="BUSY"):
                until(lambda: not node.call_if_allowed("CONFIG", "GET", "repl-backlog-size"))


def test_valkeys_log_of_large_requests_is_scanned_and_cleared(backend, client):
    if not client.config_get("commandlog-request-larger-than"):
        pytest.skip("Only Valkey 8.1 and later have one.")
    client.set("k", SECRET + " " * (1 << 20))
    backend.forget("k")
    assert scan([source for source in backend.files() if isinstance(source, bytes)], [SECRET]).hits
    backend.purge()
    assert client.execute_command("COMMANDLOG", "LEN", "large-request") == 0


def test_stopping_the_expiry_stops_that_of_a_hashs_fields(backend, client):
    client.hset("k", mapping={f"field {number}": KEPT for number in range(501)})
    client.expire("k", 1000)
    if has_field_expiry := bool(client.command_list(pattern="hexpire")):
        client.hexpire("k", 1000, *client.hkeys("k"))
    backend.stop_expiry("k", ())
    assert {client.ttl("k"), *(client.httl("k", *client.hkeys("k")) if has_field_expiry else ())} == {-1}


def test_a_collection_that_expires_while_it_is_read_is_a_miss(backend, client, monkeypatch):
    real = Node._all
    client.hset("k", "field", SECRET)
    monkeypatch.setattr(Node, "_all", lambda *given: (real(*given), client.delete("k"))[0])
    assert backend.read("k") is None


def test_without_persistence_nothing_is_written_and_nothing_is_shown(tmp_path):
    with Server(tmp_path / "redis") as server:
        server.client.set("alice:home-address", SECRET)
        assert forget(server.url, tmp_path) == ("unverified", {"scan-inconclusive"})
        assert not list(server.folder.iterdir())


def test_a_server_that_refuses_config_ends_unverified(shared, client, tmp_path):
    client.execute_command("ACL", "SETUSER", "app", "on", ">p@ss/word", "~*", "+@all", "-config")
    client.set("alice:home-address", SECRET)
    url = f"redis://app:p%40ss%2Fword@{shared.name}"
    with closing(connect(url)) as backend:
        assert backend.files() is None
        assert "word" not in backend.name + backend.identity
    assert forget(url, tmp_path) == ("unverified", {"scan-inconclusive"})
    client.execute_command("ACL", "SETUSER", "app", "-bgrewriteaof")
    with closing(connect(url)) as backend, pytest.raises(BackendError, match="refused BGREWRITEAOF"):
        backend.purge()


def test_a_local_folder_is_not_taken_for_that_of_a_server_elsewhere(shared, backend, tmp_path, monkeypatch):
    node = Node("127.0.0.1", shared.port, {})
    assert _works_in(node, shared.folder)
    assert not _works_in(node, tmp_path)
    # As through a tunnel: the id that the server reports is that of a local Redis with the same folder.
    with closing(node), Server(shared.folder, "--dbfilename", "twin.rdb") as twin:
        real = Node.info
        monkeypatch.setattr(Node, "info", lambda *given: real(*given) | {"process_id": str(twin.process.pid)})
        assert backend.files() is None


def test_tls_checks_the_certificate(tmp_path):
    if not shutil.which("openssl"):
        missing("openssl")
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-key-file", key, "--tls-cert-file", certificate, "--tls-auth-clients", "no"]
    with Server(tmp_path / "redis", *PERSISTENT, *tls) as server:
        server.client.set("alice:home-address", SECRET)
        with pytest.raises(BackendError):
            connect(f"rediss://127.0.0.1:{port}")
        assert forget(f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}", tmp_path) == ("erased", set())


@pytest.mark.parametrize("tail", ["/x", "/0/1", "x", "?timeout=0", "?timeout=nan", "?replica=", "?ssl_ca_certs=a", "#"])
def test_a_malformed_url_is_refused(shared, tail):
    with pytest.raises(InvalidInput):
        connect(shared.url + tail)


def test_a_replica_is_refused_as_the_primary(pair):
    with pytest.raises(InvalidInput, match="primary"):
        connect(pair.handles[1].url)
