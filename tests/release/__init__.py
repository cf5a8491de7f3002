"""What a release promises: a program written against it keeps working, and what it stored opens whole.

These tests use the public interface alone. Their files in `tests/fixtures` are never made again; a release adds its
own. `PYTHONPATH=tests python -m release NAME` records the surface of the checked-out code as that of release NAME.
"""
