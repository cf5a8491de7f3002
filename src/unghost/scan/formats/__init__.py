"""The file formats that hide bytes from a plain search. Each module with a `decode` is a `scan.model.Format`."""
