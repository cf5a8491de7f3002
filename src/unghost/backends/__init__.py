"""One module for each foreign store. Each has `connect(location)`."""
