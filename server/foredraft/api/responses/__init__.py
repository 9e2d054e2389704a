"""OpenAI's Responses dialect."""

from foredraft.api.responses.routes import router

__all__ = ["router"]
