"""Drafters with weights of their own: draft models and trained heads."""
