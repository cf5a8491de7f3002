"""Changing a cluster's home without its lock."""
