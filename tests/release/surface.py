"""A release's surface as a text file, and what a later one may not do to it.

A surface has parts, a part has items, and an item has a set of facts:

    [unghost]
    open(): function
    open(home_or_url): by name; position 1; required
    open(create): by name; default True

A fact is something that a program may rely on, so a compatible change only adds items and facts. The exception is
`required`, which may be dropped, and may be added only to the parameters of something that is new itself.
"""

from . import describing

REQUIRED = "required"

_HEADING = "# The public surface of release {}. Never edit or record it again: see tests/release/surface.py."


def breaks(promised, current):
    """List each way in which the current items would break a program that was written against the promised ones."""
    found = []
    for item, facts in promised.items():
        if item in current:
            found += [f"{item} has lost: {fact}" for fact in sorted(facts - current[item] - {REQUIRED})]
        else:
            found.append(f"{item} is gone")
    for item, facts in current.items():
        if REQUIRED in facts and REQUIRED not in promised.get(item, ()) and _owners(item) & promised.keys():
            found.append(f"{item} is newly required")
    return found


def _owners(item):
    """Return what may have this parameter: `Ref()` and `Ref` for `Ref(id)`, `unghost read` for `unghost read --ns`."""
    if item.endswith(")"):
        name = item.rpartition("(")[0]
        return {name, f"{name}()"}
    return {item.rpartition(" ")[0]}


def load(file):
    parts = {}
    for line in file.read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            items = parts[line[1:-1]] = {}
        elif line and not line.startswith("#"):
            item, _, facts = line.partition(": ")
            items[item] = set(facts.split("; ")) if facts else set()
    return parts


def record(release, folder, parts=describing.PARTS):
    """Write the current surface to a new file in the folder, and return its path. Every extra must be installed."""
    file = folder / f"surface-{release}.txt"
    if file.exists():
        raise FileExistsError(f"{file.name} exists, and a release's surface is never recorded again.")
    lines = [_HEADING.format(release)]
    for name, part in parts.items():
        lines += ["", f"[{name}]"]
        for item, facts in part.describe(inherited=False).items():
            lines.append(f"{item}: {'; '.join(sorted(facts))}" if facts else item)
    file.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")
    return file
