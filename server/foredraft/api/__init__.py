"""HTTP dialects to and from the internal request and its events."""
