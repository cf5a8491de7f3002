"""One module for each file format that hides bytes from a plain search. See `scan.model.Format`."""
