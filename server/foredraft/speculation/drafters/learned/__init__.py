"""What the `learned` drafter knows, and how it comes to know it."""
