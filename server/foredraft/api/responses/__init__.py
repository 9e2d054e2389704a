"""OpenAI's Responses dialect, without stored responses."""

from foredraft.api.responses.routes import router

__all__ = ["router"]
