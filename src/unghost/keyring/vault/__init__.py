"""Pages in Vault or OpenBao, on the KV v2 engine."""
