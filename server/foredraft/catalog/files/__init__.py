"""The model files on this machine: which a recipe runs from, whose they are, and their removal."""
