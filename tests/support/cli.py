"""Running the command line in this process, through its real entry point."""

import json
import sys
from dataclasses import dataclass

import pytest

from unghost.cli import main


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def runner(capsys, monkeypatch, folder):
    def run(*arguments, stdin=b""):
        (folder / "stdin").write_bytes(stdin)
        monkeypatch.setattr(sys, "argv", ["unghost", *map(str, arguments)])
        with open(folder / "stdin") as source:
            monkeypatch.setattr(sys, "stdin", source)
            with pytest.raises(SystemExit) as exited:
                main()
        return Ran(exited.value.code or 0, *capsys.readouterr())

    return run
