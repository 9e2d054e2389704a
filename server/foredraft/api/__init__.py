"""HTTP dialects, mapped onto the internal request and its events."""
