"""Logits processors, grammars and the seeded draw."""
