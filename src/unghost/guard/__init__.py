"""Verifying forgets on stores that are not ours."""
