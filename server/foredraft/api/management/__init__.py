"""The routes that download, load, configure and watch models."""
