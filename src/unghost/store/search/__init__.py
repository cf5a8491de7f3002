"""Finding records by their words and their meaning. Nothing here writes an index to disk."""
