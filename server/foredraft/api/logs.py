"""The server's log, on stderr: one line for each record, as text or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from foredraft.api.settings import ServerSettings

_BARE = re.compile(r"[\w./:+-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = " ".join(super().formatMessage(record).splitlines())
        pairs = (f" {name}={_spelled(value)}" for name, value in _fields(record).items())
        return line + "".join(pairs)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(settings: ServerSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("foredraft").setLevel(settings.log_level.upper())


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    return getattr(record, "fields", {})


def _spelled(value: Any) -> str:
    """Quoting keeps a path or a name from forging a field or a line."""
    is_bare = type(value) in (int, float) or (isinstance(value, str) and _BARE.fullmatch(value))
    return str(value) if is_bare else json.dumps(value)
