"""Prints the residue table of docs/how-to/guard.md. It starts each store itself."""

import tempfile
from pathlib import Path

from support.residue import STORES, measure

print(
    "| Store | Left of 20 after its own delete | After a guarded forget with purge | Status | Bystanders lost of 200 |"
)
print("|---" * 5 + "|")
for name in STORES:
    with tempfile.TemporaryDirectory() as folder:
        row = measure(name, Path(folder))
    print(
        f"| {row.version} | {row.after_delete} | {row.after_purge} | {row.status} | {row.bystanders_lost} |", flush=True
    )
