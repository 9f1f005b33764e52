"""What users get: the join of rows and answers, publishing, exports and the report."""
