"""A model's own process: the loop that runs in it, and the server's end of it."""
