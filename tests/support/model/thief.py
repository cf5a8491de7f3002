"""Somebody who has every state that the data ever had, and the keys as they are now."""

from support import reader


class Thief:
    def __init__(self, home):
        self._home, self._tried, self._opened = home, {}, {}
        self.rows, self._last = set(), None

    def look(self):
        """Notes the data's rows, and tries each surviving key that it has not tried on a row yet."""
        self.current = reader.rows_now(self._home / "data")
        self.rows |= self.current.keys()
        keyring = reader.keyring(self._home / "keys")
        if (keyring, len(self.rows)) == self._last:
            return
        self._last, self.live_ids, spare = (keyring, len(self.rows)), keyring.live_ids(), set(keyring.spare())
        self.recovered = {row: payload for row in self.rows if (payload := self._open(row, keyring.keys, spare))}
        self.recovered_ids = {row.id.hex() for row in self.recovered}

    def _open(self, row, keys, spare):
        needed = tuple(map(keys.get, row.slots()))
        if None not in needed:
            return self._opened.get((row, needed)) or self._opened.setdefault((row, needed), row.unseal(needed))
        untried = spare - self._tried.get(row, set())
        self._tried[row] = spare
        return next(filter(None, (row.unseal([key or other for key in needed]) for other in untried)), None)
