"""Drafters that look the latest tokens up in earlier text."""
