"""Forgetting a fact: search proposes, a judge decides, and one forget takes what was chosen."""
