"""The resolved recipe: what is left once every accepted spelling has been read."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

SpecType = Literal[
    "auto",
    "none",
    "suffix",
    "ngram-simple",
    "ngram-mod",
    "ngram-map-k",
    "ngram-map-k4v",
    "draft-simple",
    "draft-mtp",
    "draft-eagle3",
    "draft-dflash",
    "draft-dspark",
    "draft-medusa",
]
Schedule = Literal["measured", "heuristic", "fixed"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class SpeculativeConfig(Section):
    spec_type: SpecType | tuple[SpecType, ...] = "auto"
    draft_model: str | None = None
    draft_device: str | None = None
    draft_gpu_layers: int | None = None
    # None leaves each drafter its own default.
    ngram_size_n: int | None = Field(None, ge=1, le=1024)
    ngram_size_m: int | None = Field(None, ge=1, le=1024)
    ngram_min_hits: int | None = Field(None, ge=1)
    draft_min: int = Field(0, ge=0)
    draft_max: int = Field(32, ge=0, le=1024)
    draft_p_min: float = Field(0.0, ge=0, le=1)
    schedule: Schedule = "measured"

    @property
    def spec_types(self) -> tuple[SpecType, ...]:
        return (self.spec_type,) if isinstance(self.spec_type, str) else self.spec_type


class RecipeOptions(Section):
    """None means fitted to free memory, measured, or llama.cpp's default."""

    ctx_size: int | None = Field(None, ge=1)
    parallel: int = Field(4, ge=1, le=64)
    device: str | None = None
    gpu_layers: int | None = None
    flash_attn: bool | None = None
    threads: int | None = Field(None, ge=1, le=512)
    batch_size: int | None = Field(None, ge=1)
    ubatch_size: int | None = Field(None, ge=1)
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    cache_ram_mb: int | None = Field(None, ge=0)
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    kernels: Literal["auto", "stock"] = "auto"
    batch_invariant: bool | None = None
    static_shapes: bool | None = None


class WatermarkConfig(Section):
    keys: tuple[int, ...] = Field(min_length=1, max_length=64)
    ngram_len: int = Field(5, ge=2, le=64)


class ProcessorConfig(Section):
    """A logits processor from the `foredraft.logits_processors` entry point group."""

    name: str
    options: dict[str, Any] = {}


class SamplingConfig(Section):
    """A recipe's defaults. A request's own fields are laid over them."""

    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repeat_penalty: float = Field(1.0, gt=0)
    repeat_last_n: int = Field(64, ge=-1)
    seed: int | None = None
    dry_multiplier: float = Field(0.0, ge=0)
    dry_base: float = Field(1.75, ge=1)
    dry_allowed_length: int = Field(2, ge=1)
    dry_penalty_last_n: int = Field(-1, ge=-1)
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: float = Field(5.0, gt=0)
    mirostat_eta: float = Field(0.1, ge=0)
    watermark: WatermarkConfig | None = None
    processors: tuple[ProcessorConfig, ...] = ()


class Checkpoints(Section):
    main: str


class Recipe(Section):
    model_name: str
    checkpoints: Checkpoints
    labels: tuple[str, ...] = ()
    recipe_options: RecipeOptions = RecipeOptions()
    sampling: SamplingConfig = SamplingConfig()
    speculative_config: SpeculativeConfig = SpeculativeConfig()
