"""Forgetting in all its forms, and the holds that stop it."""
