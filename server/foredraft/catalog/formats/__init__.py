"""Other servers' formats: llama-server's flags, and Lemonade's and vLLM's keys."""
