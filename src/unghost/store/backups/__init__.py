"""Writing the data to a file, and putting it back."""
