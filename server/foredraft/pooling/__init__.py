"""The engine of embedding and reranking models."""
