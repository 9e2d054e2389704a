"""Generated text to reasoning, content and tool calls."""

from foredraft.chat.reply import ContentText, ReplyPart


class ReplyParser:
    """Reads one choice. The parts join to the same reply however the text is split."""

    calls = 0

    def feed(self, text: str) -> list[ReplyPart]:
        return [ContentText(text)] if text else []

    def finish(self) -> list[ReplyPart]:
        """Hands over whatever was held back."""
        return []
