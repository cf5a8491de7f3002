"""Failing or stopping at every write and sync, SQLite's own too, and what a power cut then leaves. Linux only."""
