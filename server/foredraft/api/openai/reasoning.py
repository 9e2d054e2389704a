"""The many fields in which clients ask for reasoning, or for none."""

from typing import Any

from foredraft.api.serving.fields import Body, Count


class Thinking(Body):
    """Anthropic's field, which DeepSeek's and Z.ai's chat completions have too."""

    type: str = "adaptive"
    budget_tokens: Count | None = None

    @property
    def enabled(self) -> bool | None:
        """None leaves it to the recipe, and then to the template."""
        return {"enabled": True, "disabled": False}.get(self.type)


class ReasoningOptions(Body):
    """OpenAI's field, with OpenRouter's additions."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class ReasoningFields(Body):
    """Where two disagree, the one that is listed first wins."""

    chat_template_kwargs: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    thinking: Thinking | bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | bool | None = None

    def template_kwargs(self) -> dict[str, Any]:
        given = (self.enable_thinking, self.thinking, self.reasoning)
        switches = [each.enabled if isinstance(each, Body) else each for each in given]
        variables = {
            "enable_thinking": next((each for each in switches if each is not None), None),
            "reasoning_effort": self.effort() or None,
        }
        asked = {name: value for name, value in variables.items() if value is not None}
        return asked | (self.chat_template_kwargs or {})

    def effort(self) -> str | None:
        nested = self.reasoning.effort if isinstance(self.reasoning, ReasoningOptions) else None
        return self.reasoning_effort or nested

    def thinking_budget(self) -> int | None:
        if isinstance(self.thinking, Thinking) and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return self.reasoning.max_tokens if isinstance(self.reasoning, ReasoningOptions) else None
