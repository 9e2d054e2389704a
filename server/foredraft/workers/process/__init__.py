"""A model's processes: the one that runs it, the server's end of that, and the one for prompts."""
