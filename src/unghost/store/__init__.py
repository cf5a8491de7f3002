"""The store: sealed records on one side, their keys on the other."""
