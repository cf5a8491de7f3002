"""Small faults put into the source one at a time, to see which of them no test notices. `make mutate` runs it."""
