"""The grammars that hold a reply to its tools and its response format."""
