"""One target under libFuzzer: `python -m fuzz.engine TARGET FOLDER [libFuzzer's arguments]`."""

import random
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import atheris

# Instrumenting all of unghost takes ten seconds a target, and slows each input for coverage that steers nothing.
_PARSERS = re.compile(
    r"unghost\.(scan\.(formats|containers|scanner)|keyring\.(?!vault)|documents|times|ledger"
    r"|rules\.(claims|policy|durations|verdict)|store\.(imports|drafts|names|policy_source))"
)


def _other_modules():
    source = Path(find_spec("unghost").origin).parent
    names = (".".join(path.relative_to(source.parent).with_suffix("").parts) for path in source.rglob("*.py"))
    return [name for name in names if not _PARSERS.match(name)]


def main(name, folder, *arguments):
    libraries = {"tar": ["tarfile"], "zip": ["zipfile"], "policy": ["tomllib"]}.get(name, [])
    with atheris.instrument_imports(include=["unghost", *libraries], exclude=_other_modules()):
        from unghost.scan.scanner import _formats

        from .oracle import accepts
        from .targets import TARGETS

        _formats()  # The scanner imports its decoders at their first use, which would be too late.
    target = TARGETS[name]

    def mutate(data, longest, seed):
        draw = random.Random(seed)
        return (target.mutate(data, draw) if draw.random() < 0.6 else atheris.Mutate(data, longest))[:longest]

    atheris.Setup([sys.argv[0], *arguments], lambda data: accepts(target, data, Path(folder)), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
