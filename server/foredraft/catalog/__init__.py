"""Recipes, downloads and conversion."""
