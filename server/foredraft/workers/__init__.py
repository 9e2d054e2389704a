"""One supervised process per loaded model, and the pool that holds them."""
