"""Times a model on this machine, and remembers the results."""
