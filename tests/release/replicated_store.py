"""The guarded store in `release-557aa81.zip`: two files of LangGraph's SqliteStore, a primary and its replica."""

import unghost


class ReplicatedStore:
    """unghost's own back end for the primary, with a replica, subjects and an identity that survives unpacking."""

    # What 557aa81 derives for a file at this path. Left to itself it would use the folder of each test.
    identity = "langgraph+sqlite:///srv/app/primary.db"

    def __init__(self, folder):
        self.primary = unghost.connect(f"langgraph+sqlite://{folder / 'primary.db'}?secure_delete=off")
        self.replica = unghost.connect(f"langgraph+sqlite://{folder / 'replica.db'}?secure_delete=off")
        self.replica_is_up = False

    def __getattr__(self, name):
        return getattr(self.primary, name)

    def start_replica(self):
        """Bring the replica back, and apply the deletes that it missed."""
        self.replica_is_up = True
        self.replica.forget_many(list(set(self.replica.keys(())) - set(self.primary.keys(()))))

    def write(self, key, value, *, namespace=()):
        for node in self._running():
            node.write(key, value, namespace=namespace)

    def forget(self, key, *, namespace=()):
        self.forget_many([(namespace, key)])

    def forget_many(self, names):
        for node in self._running():
            node.forget_many(names)

    def keys_of(self, subject):
        """Without this, a hold on any subject of the home would hold every forget here."""
        return self.primary.keys(("customers", subject))

    def replicas(self):
        if not self.replica_is_up:
            return [unghost.Replica("replica-1", None)]
        return [unghost.Replica("replica-1", self.replica.read, 0, self.replica.files())]

    def purge(self):
        for node in self._running():
            node.purge()

    def close(self):
        self.primary.close()
        self.replica.close()

    def _running(self):
        return [self.primary, self.replica] if self.replica_is_up else [self.primary]
