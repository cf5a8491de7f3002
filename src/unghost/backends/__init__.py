"""A module or package for each foreign store, with `connect(location)`, and what several of them share."""
