"""Anthropic's Messages dialect."""

from foredraft.api.messages.routes import router

__all__ = ["router"]
