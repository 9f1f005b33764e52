"""Durable state: the answer log, kept rows, the manifest, the history and claims."""
