"""The hash chain of what was forgotten, and the signed receipts for it."""
