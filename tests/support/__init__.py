"""Models, servers and data that the tests share."""
