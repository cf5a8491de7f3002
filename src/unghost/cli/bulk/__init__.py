"""`forget --from`: many requests from one spreadsheet."""
