"""Start or stop a PostgreSQL primary, its standby and Vault on loopback, to try unghost on them."""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from shlex import quote

import filelock
import hvac
import local_postgres
import local_vault
import psycopg
from processes import Problem, free_ports

# For root, PostgreSQL runs under another account, which cannot enter /root.
FOLDER = Path(__file__).resolve().parents[1] / ".cluster" if os.geteuid() else Path("/var/lib/unghost-cluster")
PORTS = "ports.json"


def start(folder):
    local_postgres.programs(), local_vault.program()  # A missing one is named before anything is made.
    _claim(folder)
    with filelock.FileLock(folder / "lock"):
        home, keys = _start_all(folder, json.loads((folder / PORTS).read_text()))
    print(f"# A primary, a standby and Vault are running, with their files in {folder}. To use them:")
    print(f"export UNGHOST_HOME={quote(home)}")
    print(f"export UNGHOST_KEYS={quote(keys)}")
    print(f"export PGPASSFILE={quote(str(folder / 'pgpass'))}")
    print(f'export VAULT_TOKEN="$(cat {quote(str(folder / "token"))})"')


def stop(folder):
    if not (folder / PORTS).exists():
        print(f"There is no cluster in {folder}.")
        return
    with filelock.FileLock(folder / "lock"):
        stopped = [server.name for server in _servers(folder) if server.stop()]
    print(f"Stopped: {', '.join(stopped) or 'nothing was running'}. The data and the keys stay in {folder}.")


def _servers(folder):
    """In the order of stopping. A primary sends its standby the last of its log before it ends."""
    return [*(local_postgres.server(folder, name) for name in ("primary", "standby")), local_vault.server(folder)]


def _claim(folder):
    if (folder / PORTS).exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise Problem(f"{folder} holds other files. Name an empty folder, as in `make cluster CLUSTER=DIR`.")
    folder.chmod(0o700 if os.geteuid() else 0o711)
    names = ("primary", "standby", "vault", "raft")
    (folder / PORTS).write_text(json.dumps(dict(zip(names, free_ports(len(names)), strict=True))))


def _start_all(folder, ports):
    """A start that fails stops what it began."""
    idle = [server for server in _servers(folder) if not server.process()]
    try:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda side: side.start(folder, ports), (local_postgres, local_vault)))
    except BaseException:
        for server in idle:
            server.stop()
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help=f"default: {FOLDER}")
    asked = parser.parse_args()
    try:
        {"start": start, "stop": stop}[asked.action](asked.folder.resolve())
    except (Problem, OSError, psycopg.Error, hvac.exceptions.VaultError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
