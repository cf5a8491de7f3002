"""Fuzzing of unghost's own parsers: `PYTHONPATH=tests python -m fuzz [SECONDS] [TARGET...]`.

A target is a function of bytes, and has seeds that code makes. Only `engine` needs atheris.
"""
