"""Fits a model, its cache and its drafts to the memory of each device."""
