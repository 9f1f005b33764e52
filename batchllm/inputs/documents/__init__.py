"""Documents to their readable text."""
