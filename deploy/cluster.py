"""Start or stop a PostgreSQL primary, its standby and a key server on loopback, to try unghost on them."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shlex import quote

import filelock
import hvac
import local_bucket
import local_postgres
import local_vault
import psycopg
from processes import Problem, free_ports

# For root, PostgreSQL runs under another account, which cannot enter /root.
FOLDER = Path(__file__).resolve().parents[1] / ".cluster" if os.geteuid() else Path("/var/lib/unghost-cluster")
PORTS = "ports.json"
KEY_SERVERS = {"vault": local_vault, "bucket": local_bucket}


def start(folder, kind):
    local_postgres.programs()  # A missing one is named before anything is made.
    key_server = _key_server(folder, kind)
    _claim(folder, key_server)
    with filelock.FileLock(folder / "lock"):
        home, keys = _start_all(folder, key_server, ports := json.loads((folder / PORTS).read_text()))
    name = "Vault" if key_server is local_vault else "a bucket"
    print(f"# A primary, a standby and {name} are running, with their files in {folder}. To use them:")
    print(f"export UNGHOST_HOME={quote(home)}")
    print(f"export UNGHOST_KEYS={quote(keys)}")
    print(f"export PGPASSFILE={quote(str(folder / 'pgpass'))}")
    print(*key_server.exports(folder, ports), sep="\n")


def _key_server(folder, kind):
    """The one that the cluster was made with, or the one that is asked for, or the first that is installed."""
    if (folder / PORTS).exists():
        made = "vault" if "vault" in json.loads((folder / PORTS).read_text()) else "bucket"
        if kind not in (None, made):
            raise Problem(f"The cluster in {folder} was made with KEYS={made}. Name another folder with CLUSTER=DIR.")
        kind = made
    problems = []
    for each in [KEY_SERVERS[kind]] if kind else KEY_SERVERS.values():
        try:
            each.program()
            return each
        except Problem as problem:
            problems.append(str(problem))
    raise Problem(" Or keep the keys in a bucket: ".join(problems))


def stop(folder):
    if not (folder / PORTS).exists():
        print(f"There is no cluster in {folder}.")
        return
    with filelock.FileLock(folder / "lock"):
        stopped = [server.name for server in _servers(folder) if server.stop()]
    print(f"Stopped: {', '.join(stopped) or 'nothing was running'}. The data and the keys stay in {folder}.")


def _servers(folder):
    """In the order of stopping. A primary sends its standby the last of its log before it ends."""
    databases = (local_postgres.server(folder, name) for name in ("primary", "standby"))
    return [*databases, *(each.server(folder) for each in KEY_SERVERS.values())]


def _claim(folder, key_server):
    if (folder / PORTS).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise Problem(f"{folder} holds other files. Name an empty folder, as in `make cluster CLUSTER=DIR`.")
    folder.chmod(0o700 if os.geteuid() else 0o711)
    names = ("primary", "standby", *key_server.PORTS)
    (folder / PORTS).write_text(json.dumps(dict(zip(names, free_ports(len(names)), strict=True))))


def _start_all(folder, key_server, ports):
    """A start that fails stops what it began."""
    idle = [server for server in _servers(folder) if not server.process()]
    try:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda side: side.start(folder, ports), (local_postgres, key_server)))
    except BaseException:
        for server in idle:
            server.stop()
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help=f"default: {FOLDER}")
    parser.add_argument("--keys", choices=KEY_SERVERS, help="default: the first of these that is installed")
    asked = parser.parse_args()
    try:
        start(asked.folder.resolve(), asked.keys) if asked.action == "start" else stop(asked.folder.resolve())
    except (Problem, OSError, psycopg.Error, hvac.exceptions.VaultError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
