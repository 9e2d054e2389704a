"""What a template can do and how it marks a reply, found by rendering small conversations."""
