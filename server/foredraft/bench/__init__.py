"""The live benchmark, and its replay on recorded traces."""
