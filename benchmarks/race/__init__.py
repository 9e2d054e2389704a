"""Foredraft against llama-server and ik_llama.cpp, on the same files."""
