"""The keyring as pages on a server, which is Vault or a bucket."""
