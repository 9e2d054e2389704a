"""The server's settings. Each has a flag of `foredraft serve` and a FOREDRAFT_* variable."""

import ipaddress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from foredraft.api.http.keys import named_keys
from foredraft.contracts.errors import SettingsError
from foredraft.workers.settings import PoolSettings
from foredraft.workers.stats import Caller


def _split_commas(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]


Texts = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_ALL_MODELS = 10_000
_LOWER = BeforeValidator(str.lower)


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FOREDRAFT_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: Texts = Field((), repr=False)
    api_key_file: Path | None = None
    admin_key: Texts = Field((), repr=False)
    allowed_hosts: Texts = ()
    allowed_origins: Texts = ()
    open_metrics: bool = False
    metrics_prefix: str = Field("foredraft_", pattern=r"^[A-Za-z_][A-Za-z0-9_:]*$")
    # As in llama-server, 0 is no limit.
    max_loaded_models: int = Field(PoolSettings.max_loaded_models, ge=0)
    memory_budget_mb: int | None = Field(None, ge=1)
    max_queue: int = Field(PoolSettings.max_queue, ge=1)
    max_body_mb: float = Field(32, gt=0, allow_inf_nan=False)
    max_upload_gb: float = Field(100, gt=0, allow_inf_nan=False)
    hang_timeout: Seconds = PoolSettings.hang_seconds
    load_timeout: Seconds = PoolSettings.load_seconds
    client_timeout: Seconds = 60
    drain_timeout: Seconds = 30
    flush_timeout: Seconds = PoolSettings.flush_seconds
    heartbeat_interval: Seconds = 10
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _LOWER] = "info"
    log_format: Annotated[Literal["text", "json"], _LOWER] = "text"

    @classmethod
    def read(cls, **flags: Any) -> "ServerSettings":
        """Flags that are not None win over the environment."""
        try:
            settings = cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            spellings = f"--{name.replace('_', '-')} (FOREDRAFT_{name.upper()})"
            raise SettingsError(f"Invalid {spellings}: {problem['msg']}.") from None
        for name in ("api_key", "admin_key"):
            if flags.get(name) and not getattr(settings, name):
                flag = f"--{name.replace('_', '-')}"
                raise SettingsError(f"{flag} is empty. Give a key, or leave the flag out.")
        return settings

    @cached_property
    def callers(self) -> dict[str, Caller]:
        """By secret. Empty for a server that anyone may call."""
        return named_keys(self.api_key, self.api_key_file, self.admin_key)

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def pool(self, engine_factory: str) -> PoolSettings:
        return PoolSettings(
            engine_factory=engine_factory,
            max_loaded_models=self.max_loaded_models or _ALL_MODELS,
            memory_budget=self.memory_budget_mb and self.memory_budget_mb << 20,
            max_queue=self.max_queue,
            hang_seconds=self.hang_timeout,
            load_seconds=self.load_timeout,
            flush_seconds=self.flush_timeout,
        )
