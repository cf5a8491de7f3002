"""Looking after the keys: mirrors, rotation, losses and moves."""
