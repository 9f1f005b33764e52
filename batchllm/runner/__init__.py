"""The commands: run, try, plan, status, export and report, over the packages below."""
