"""The real server with a real embedder and reranker, beside a puppet that chats and calls tools."""

from tests.support.server import write_recipe
from tests.support.tool_server import tool_server

QUERY = "Which planet is closest to the sun?"
DOCUMENTS = [
    "Sourdough needs a starter, flour, water and salt.",
    "Mercury orbits nearer to the sun than any other planet.",
    "The moon circles the earth about once a month.",
]


def retrieval_server(home, chat_model, embedding_model, reranking_model, infill_model):
    """Its recipes name no task, so each is read from its GGUF."""
    folder, fitted = home / "recipes", {"ctx_size": None}
    write_recipe(folder, "embedder", embedding_model, options=fitted, aliases=["nomic-embed-text"])
    write_recipe(folder, "unpooled", embedding_model, options=fitted | {"pooling": "none"})
    write_recipe(folder, "reranker", reranking_model, options=fitted)
    write_recipe(folder, "coder", infill_model)
    return tool_server(home, chat_model)
