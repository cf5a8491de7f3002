"""The policy, and the records that expire under it."""
