"""The two servers that a home moves to, and what a move may assume about them."""

from contextlib import suppress
from dataclasses import dataclass

from unghost.errors import Error, InvalidInput
from unghost.keyring.vault import arrival
from unghost.keyring.vault.arrival import Found
from unghost.keyring.vault.client import Client
from unghost.store.custody import loading
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.move_markers import Departure


@dataclass(frozen=True)
class Destination:
    data: PostgresAddress
    vault: Client | None  # None if the keys are in Vault already.

    @property
    def names(self) -> tuple[str, str | None]:
        """For a note or a message, so without a user or a password."""
        schema = "" if self.data.schema == PostgresAddress.schema else f"?schema={self.data.schema}"
        return f"{self.data}{schema}", f"vault+{self.vault.address}" if self.vault else None

    def data_found(self, plan: Departure) -> Found:
        return loading.look(self.data, plan.claim, bytes.fromhex(plan.home))

    def keys_found(self, plan: Departure) -> Found | None:
        return arrival.look(self.vault, plan.claim, bytes.fromhex(plan.home)) if self.vault else None

    def is_that_of(self, plan: Departure) -> bool:
        """After a failover a server may have another name. The claim then shows that it is the same."""
        (data, keys), ours = self.names, (Found.CLAIM, Found.HOME)
        same_keys = keys == plan.target_keys or (plan.target_keys is not None and self.keys_found(plan) in ours)
        return same_keys and (data == plan.target or self.data_found(plan) in ours)

    def require_free(self, plan: Departure) -> None:
        for name, found in zip(self.names, (self.data_found(plan), self.keys_found(plan)), strict=True):
            if found in (Found.HOME, Found.OTHER):
                what = "a copy of this home" if found is Found.HOME else "another home, or something else"
                raise InvalidInput(f"{name} is not empty: it holds {what}. Name another schema or path.")

    def stake(self, plan: Departure) -> None:
        loading.stake(self.data, plan.claim)
        if self.vault:
            arrival.stake(self.vault, plan.claim)

    def vacate_keys(self, plan: Departure) -> None:
        if self.vault:
            arrival.vacate(self.vault, plan.claim)

    def vacate_data(self, plan: Departure) -> bool:
        """Whether it could. The rows are only ciphertext, so a database that is lost need not keep a home shut."""
        with suppress(Error):
            if self.data_found(plan) is Found.CLAIM:
                loading.vacate(self.data, plan.claim)
            return True
        return False
