"""The live benchmark, and replay of recorded traces."""
