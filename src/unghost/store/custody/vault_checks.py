"""What `doctor` finds about keys in Vault: their snapshots and their reserve."""

from unghost.keyring.vault.keyring import VaultKeyring
from unghost.keyring.vault.pages import SLOTS
from unghost.store.records import Finding


def examine(keyring: VaultKeyring) -> list[Finding]:
    return [_snapshots(keyring), _reserve(keyring)]


def _snapshots(keyring: VaultKeyring) -> Finding:
    kept = keyring.traits.snapshots
    if kept is None:
        step = "Add ?snapshots=none to the keys' URL, or how long they are kept, such as ?snapshots=7d"
        return Finding("key snapshots", True, f"Not declared, so no forget is complete. {step}", advice=True)
    if not kept:
        return Finding("key snapshots", True, "Declared as none. If Vault's storage is lost, so is every record.")
    return Finding("key snapshots", True, f"Declared to be kept for {kept / 86400:g} days. A case stays open so long.")


def _reserve(keyring: VaultKeyring) -> Finding:
    head, wanted = keyring.follower.head, keyring.client.address.reserve
    if not wanted and keyring.traits.snapshots != 0:
        detail = "None is asked for, so restoring a snapshot loses the records written since. Raise ?reserve="
        return Finding("key reserve", True, detail, advice=True)
    ahead = max(head.pages * SLOTS - head.slots, 0)
    return Finding("key reserve", True, f"{ahead:,} keys are made ahead; a snapshot taken now would have them.")
