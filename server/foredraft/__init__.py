"""An OpenAI-compatible inference server for GGUF models, with speculation on by default."""
