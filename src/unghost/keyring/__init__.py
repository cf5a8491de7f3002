"""The keys: small, apart from the data, and overwritten in place."""
