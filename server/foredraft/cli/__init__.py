"""The `foredraft` commands."""
