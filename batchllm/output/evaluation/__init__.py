"""A job's answers held against gold labels, for `eval` and the report."""
