"""Models that are on disk without a recipe. Other programs' files are only ever read."""
