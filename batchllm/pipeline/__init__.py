"""Rows to pending requests: units of input, their cache, steps, items, checks and shards."""
