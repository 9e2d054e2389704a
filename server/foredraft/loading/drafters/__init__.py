"""Loads the drafters that have weights."""
