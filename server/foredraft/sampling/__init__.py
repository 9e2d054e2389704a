"""Logits processors, grammars and the seeded sample."""
