"""Databases that can hold the data side."""
