"""The wait for first tokens behind real coding agents."""
