"""Messages to tokens; generated text to reasoning, content and tool calls."""
