"""A Hypothesis state machine on the store, beside a plain model and an independent reader."""
