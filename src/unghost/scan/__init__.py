"""Finding what a delete left in files, in the forms that stores keep it in."""
