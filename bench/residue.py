"""Prints the residue table of docs/how-to/guard.md. It starts each store itself."""

import tempfile
from pathlib import Path

from support.residue import OF_PEOPLE, STORES, measure, measure_people

print(
    "| Store | Left of 20 after its own delete | After a guarded forget with purge | Status | Bystanders lost of 200 |"
)
print("|---" * 5 + "|")
for name in (*STORES, *OF_PEOPLE):
    with tempfile.TemporaryDirectory() as folder:
        row = (measure if name in STORES else measure_people)(name, Path(folder))
    print(
        f"| {row.version} | {row.after_delete} | {row.after_purge} | {row.status} | {row.bystanders_lost} |", flush=True
    )
