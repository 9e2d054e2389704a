"""One supervised process per loaded model."""
