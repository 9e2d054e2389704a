"""Turns a Llama-architecture repository of safetensors into a GGUF, without PyTorch."""
