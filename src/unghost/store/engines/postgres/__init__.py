"""The data side in PostgreSQL."""
