"""One HTML page about a job's results and runs."""
