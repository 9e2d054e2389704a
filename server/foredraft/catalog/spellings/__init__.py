"""The other ways to write a setting: llama-server's flags, and Lemonade's and vLLM's keys."""
