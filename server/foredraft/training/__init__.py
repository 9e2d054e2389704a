"""Distils draft heads from a model's own answers, with numpy alone."""
