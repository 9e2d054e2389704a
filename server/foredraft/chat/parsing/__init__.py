"""Generated text to reasoning, content and tool calls, while it streams."""
