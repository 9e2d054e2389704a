"""Trained heads, and what they read of their target."""
