"""Finding the servers' programs, and starting and stopping the processes of one folder."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CONDA = Path(__file__).resolve().parents[1] / ".servers"
PATIENCE = 60


class Problem(Exception):
    """Shown without a traceback."""


def find(program, *folders, advice):
    for path in (None, CONDA / "bin", *folders):
        if found := shutil.which(program, path=path):
            return Path(found)
    raise Problem(f"There is no {program} program. {advice}")


def from_conda(package):
    return f"micromamba {'install' if CONDA.exists() else 'create'} --prefix {CONDA} --channel conda-forge {package}"


def environment():
    """Without the variables that could point a program at the user's own servers."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("PG", "VAULT_", "AWS_", "WEED_"))}


def run(*command, account, **variables):
    done = subprocess.run(command, capture_output=True, text=True, cwd="/", env=environment() | variables, **account)
    if done.returncode:
        raise Problem(f"{command[0].name} failed: {done.stderr.strip()}")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def write_private(path, text):
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


@dataclass(frozen=True)
class Server:
    folder: Path
    name: str
    mark: Path  # One of its arguments. A process id alone may have passed to another program.
    stop_signal: int

    def process(self):
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            process = psutil.Process(int(self._file("pid").read_text()))
            return process if str(self.mark) in process.cmdline() else None
        return None

    def start(self, command, port, is_ready, account):
        """One that runs already is only waited for."""
        child = None if self.process() else self._launch(command, port, account)
        deadline = time.monotonic() + PATIENCE
        while not is_ready():
            if (child and child.poll() is not None) or time.monotonic() > deadline:
                raise Problem(f"The {self.name} did not start. See {self._file('log')}.")
            time.sleep(0.05)

    def stop(self):
        """Whether it was running."""
        if process := self.process():
            process.send_signal(self.stop_signal)
        deadline = time.monotonic() + PATIENCE
        while self.process():
            if time.monotonic() > deadline:
                raise Problem(f"The {self.name} has not stopped. See {self._file('log')}.")
            time.sleep(0.05)
        self._file("pid").unlink(missing_ok=True)
        return process is not None

    def _launch(self, command, port, account):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:  # Whatever listens there must not be sent a password.
            raise Problem(f"Port {port}, which the {self.name} uses, is taken by another program.") from None
        with self._file("log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child = subprocess.Popen(command, cwd="/", env=environment(), start_new_session=True, **streams, **account)
        self._file("pid").write_text(str(child.pid))
        return child

    def _file(self, suffix):
        return self.folder / f"{self.name}.{suffix}"
