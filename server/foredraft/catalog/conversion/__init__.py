"""Turns a repository of safetensors into a GGUF, without PyTorch."""
