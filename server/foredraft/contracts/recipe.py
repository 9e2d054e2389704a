"""The resolved recipe: what is left once every accepted spelling has been read."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

SpecType = Literal[
    "auto",
    "none",
    "suffix",
    "ngram-simple",
    "ngram-mod",
    "ngram-map-k",
    "ngram-map-k4v",
    "learned",
    "draft-simple",
    "draft-mtp",
    "draft-eagle3",
    "draft-dflash",
    "draft-dflash2",
    "draft-dspark",
    "draft-lilicorr",
    "draft-medusa",
]

# Those that run a draft model or a head.
MODEL_SPEC_TYPES = tuple(name for name in get_args(SpecType) if name.startswith("draft-"))
Schedule = Literal["measured", "heuristic", "fixed"]
CacheType = Literal["f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"]
SplitMode = Literal["none", "layer", "row", "tensor"]
RopeScaling = Literal["none", "linear", "yarn"]
Task = Literal["generate", "embed", "rerank"]
Pooling = Literal["none", "mean", "cls", "last", "rank"]
# llama.cpp's samplers, by the letters of its --sampler-seq.
SAMPLER_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
    "a": "adaptive_p",
}
DEFAULT_SAMPLERS = tuple(SAMPLER_LETTERS[letter] for letter in "edskypmxt")
# By their spelling without case or dashes. Clients still list tfs_z, which llama.cpp has removed.
_SAMPLER_NAMES = {name.replace("_", ""): name for name in SAMPLER_LETTERS.values()} | {
    "temp": "temperature",
    "nucleus": "top_p",
    "typ": "typ_p",
    "typicalp": "typ_p",
    "tfsz": "",
}

# The alias that answers to every unknown id.
ANY_MODEL = "*"
MAX_DRY_BREAKERS = 256

# llama.cpp's sizes are 32-bit, and ctypes wraps a larger number around without a word.
_INT32 = 2**31 - 1


class Section(BaseModel):
    """The text under a field is its description in the JSON Schema."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would read true as the number 1."""
        if isinstance(value, bool):
            field = cls.model_fields[info.field_name or ""]
            if bool not in (field.annotation, *get_args(field.annotation)):
                raise ValueError("cannot be true or false")
        return value


def _check_bounds(least: int | None, most: int | None) -> None:
    if least is not None and most is not None and least > most:
        raise ValueError(
            f"draft_min ({least}) is above draft_max ({most}), so every "
            "draft would be dropped. Lower draft_min or raise draft_max"
        )


class DrafterConfig(Section):
    """One drafter's own bounds and sizes. What is absent is the shared setting."""

    ngram_size_n: int | None = Field(None, ge=1, le=1024)
    """Tokens that it looks up."""
    ngram_size_m: int | None = Field(None, ge=1, le=1024)
    """Tokens that it continues with."""
    ngram_min_hits: int | None = Field(None, ge=1, le=_INT32)
    """Occurrences that it needs."""
    draft_min: int | None = Field(None, ge=0, le=1024)
    """A shorter draft of this drafter is dropped."""
    draft_max: int | None = Field(None, ge=0, le=1024)
    """The most of its draft tokens that are verified for one sequence in a step."""
    draft_p_min: float | None = Field(None, ge=0, le=1)
    """It stops below this confidence."""

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        _check_bounds(self.draft_min, self.draft_max)
        return self


class SpeculativeConfig(Section):
    """How tokens are drafted. It changes speed, never which tokens are sampled."""

    spec_type: SpecType | tuple[SpecType, ...] = "auto"
    """A drafter or a list of them. auto is suffix, learned and any draft model or head at hand."""
    draft_model: str | None = None
    """The checkpoint or path of a draft model or head."""
    draft_device: str | None = None
    """Where the draft model runs, independently of the main model."""
    draft_gpu_layers: int | None = Field(None, ge=-1, le=_INT32)
    """Layers of the draft model on the GPU. Absent or -1: fitted to free memory."""
    ngram_size_n: int | None = Field(None, ge=1, le=1024)
    """Tokens that an n-gram drafter looks up. Absent: the drafter's own default."""
    ngram_size_m: int | None = Field(None, ge=1, le=1024)
    """Tokens that an n-gram drafter continues with. Absent: the drafter's own default."""
    ngram_min_hits: int | None = Field(None, ge=1, le=_INT32)
    """Occurrences that an n-gram drafter needs. Absent: the drafter's own default."""
    draft_min: int = Field(0, ge=0, le=1024)
    """A shorter draft is dropped."""
    draft_max: int = Field(32, ge=0, le=1024)
    """The most draft tokens that are verified for one sequence in a step."""
    draft_p_min: float = Field(0.0, ge=0, le=1)
    """A model drafter stops below this confidence."""
    schedule: Schedule = "measured"
    """How long a draft to verify: what pays, +2 after a full match and else -1, or all of it."""
    drafters: dict[SpecType, DrafterConfig] = {}
    """A drafter's own bounds and sizes, by its name, over the shared ones."""

    @property
    def spec_types(self) -> tuple[SpecType, ...]:
        return (self.spec_type,) if isinstance(self.spec_type, str) else self.spec_type

    @property
    def needs_weights(self) -> bool:
        """Whether it asks for a draft model or a head by name, which `auto` does not."""
        return any(name in MODEL_SPEC_TYPES for name in self.spec_types)

    def for_drafter(self, name: str) -> Self:
        """These settings as that drafter sees them. A bound of its own moves the shared other."""
        own = next((config for key, config in self.drafters.items() if key == name), None)
        if own is None:
            return self
        fields = own.model_dump(exclude_none=True)
        if own.draft_min is not None:
            fields.setdefault("draft_max", max(self.draft_max, own.draft_min))
        if own.draft_max is not None:
            fields.setdefault("draft_min", min(self.draft_min, own.draft_max))
        return self.model_copy(update=fields)

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if not self.spec_types:
            raise ValueError('spec_type is an empty list. Write "none" to turn speculation off')
        if "none" in self.spec_types and len(self.spec_types) > 1:
            raise ValueError('spec_type lists "none" beside a drafter. Remove one of them')
        if self.drafters.keys() & {"auto", "none"}:
            raise ValueError("drafters takes the names of drafters, which auto and none are not")
        _check_bounds(self.draft_min, self.draft_max)
        return self


class LoraConfig(Section):
    """A LoRA adapter, applied to every request."""

    path: str
    """The adapter's GGUF: org/repo:file.gguf, or a path relative to the recipe."""
    scale: float = 1.0
    """Its strength."""


class RecipeOptions(Section):
    """How the model is loaded. What is absent is fitted to free memory, or measured."""

    ctx_size: int | None = Field(None, ge=1, le=_INT32)
    """The most tokens that one request may use. Absent, 0 or -1: as trained, if that fits."""
    parallel: int = Field(4, ge=1, le=64)
    """Sequences that run at once."""
    device: str | None = None
    """Where the model runs."""
    gpu_layers: int | None = Field(None, ge=-1, le=_INT32)
    """Layers on the GPU. Absent or -1: fitted to free memory."""
    cpu_moe_layers: Annotated[int, Field(ge=0, le=_INT32)] | Literal["all"] | None = None
    """The first layers, whose experts stay on the CPU, or "all". Absent: fitted."""
    expert_cache_mb: int | None = Field(None, ge=0, le=_INT32)
    """GPU memory for a cache of the CPU's experts, in megabytes. 0: none. Absent: fitted."""
    expert_cache_cpu_share: float | None = Field(None, ge=0, le=1)
    """The share of that cache's misses that the CPU computes. Absent: measured."""
    tensor_overrides: tuple[Annotated[str, Field(pattern=r"^.+=[^=]+$")], ...] = ()
    """PATTERN=BUFFER_TYPE for each group of tensors to put somewhere, such as "exps=CPU"."""
    tensor_split: tuple[Annotated[float, Field(ge=0)], ...] = Field((), max_length=128)
    """Each GPU's share of the model. Absent: fitted."""
    split_mode: SplitMode | None = None
    """How the model is split over several GPUs. Absent: by layer."""
    main_gpu: int | None = Field(None, ge=0, le=127)
    """The number of the one GPU that split_mode "none" uses."""
    gpu_margin_mb: int | None = Field(None, ge=0, le=_INT32)
    """Memory to leave free on each device, in megabytes. Absent: 1024."""
    rpc_servers: tuple[Annotated[str, Field(pattern=r"^[^\s,]+:[0-9]{1,5}$")], ...] = ()
    """HOST:PORT of ggml RPC servers, to use as more devices. Never settable over HTTP."""
    mmap: bool | None = None
    """Whether the weights are mapped from the file, or read into memory."""
    mlock: bool = False
    """Keeps the weights from being swapped out."""
    lora: tuple[LoraConfig, ...] = Field((), max_length=64)
    """LoRA adapters."""
    rope_scaling: RopeScaling | None = None
    """How RoPE stretches the context. Absent, like each RoPE and YaRN setting: the GGUF's."""
    rope_freq_base: float | None = Field(None, gt=0)
    """RoPE's base frequency."""
    rope_freq_scale: float | None = Field(None, gt=0)
    """RoPE's frequency scale: 0.25 stretches the context four times."""
    yarn_orig_ctx: int | None = Field(None, ge=1, le=_INT32)
    """The context that the model was trained with, for YaRN."""
    yarn_ext_factor: float | None = Field(None, ge=0)
    """YaRN's mix of extrapolation. 0: interpolation alone."""
    yarn_attn_factor: float | None = Field(None, gt=0)
    """YaRN's scale of the attention's magnitude."""
    yarn_beta_fast: float | None = Field(None, gt=0)
    """YaRN's low correction dimension."""
    yarn_beta_slow: float | None = Field(None, gt=0)
    """YaRN's high correction dimension."""
    mmproj_auto: bool = False
    """Uses the projector published beside the model. Absent: on for the label vision, or for a
    checkpoint that has no recipe."""
    task: Task = "generate"
    """Whether the model writes text, embeds or reranks. Absent: as its labels or its GGUF say."""
    pooling: Pooling | None = None
    """How an embedding or a score is made from the tokens' states. Absent: the GGUF's."""
    flash_attn: bool | None = None
    """Whether to use flash attention."""
    threads: int | None = Field(None, ge=1, le=512)
    """CPU threads."""
    batch_size: int | None = Field(None, ge=1, le=_INT32)
    """The most tokens in one step."""
    ubatch_size: int | None = Field(None, ge=1, le=_INT32)
    """The most tokens in one pass through the model. Absent: fitted."""
    cache_type_k: CacheType = "f16"
    """How the KV cache stores keys."""
    cache_type_v: CacheType = "f16"
    """How the KV cache stores values."""
    cache_ram_mb: int | None = Field(None, ge=0, le=_INT32)
    """Memory for idle conversations, in megabytes."""
    cache_disk_mb: int | None = Field(None, ge=0, le=_INT32)
    """Disk for saved conversations, in megabytes. 0 writes none."""
    idle_prefill: bool = True
    """Computes the history of a conversation's next turn while the model is idle."""
    idle_unload_seconds: float | None = Field(None, gt=0, le=_INT32)
    """The model is unloaded after this long without a request. Absent or -1: never."""
    chat_template: str | None = None
    """A Jinja template, the path of a .jinja file, or chatml, to use in place of the GGUF's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking."""
    kernels: Literal["auto", "stock"] = "auto"
    """auto uses Foredraft's CPU kernels where they are faster; stock keeps llama.cpp's."""
    batch_invariant: bool | None = None
    """Keeps logits bit-identical whatever the draft lengths, on a CPU."""
    static_shapes: bool | None = None
    """Pads every pass to one fixed shape, as an NPU needs."""


class WatermarkConfig(Section):
    """A SynthID-Text watermark."""

    keys: tuple[int, ...] = Field(min_length=1, max_length=64)
    """The secret: one whole number for each round of the tournament."""
    ngram_len: int = Field(5, ge=2, le=64)
    """Tokens that are hashed together."""


class ProcessorConfig(Section):
    """A logits processor from the `foredraft.logits_processors` entry point group."""

    name: str
    """The entry point's name."""
    options: dict[str, Any] = {}
    """Handed to the processor."""


class SamplingConfig(Section):
    """A recipe's defaults. A request's own fields are laid over them."""

    temperature: float = Field(1.0, ge=0)
    """0 always takes the likeliest token."""
    top_p: float = Field(1.0, ge=0, le=1)
    """Keeps the likeliest tokens up to this total probability."""
    top_k: int = Field(0, ge=-1, le=_INT32)
    """Keeps this many tokens. 0 or -1: all."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Drops tokens below this share of the likeliest one's probability."""
    typical_p: float = Field(1.0, ge=0)
    """Keeps the tokens whose surprise is nearest the mean, up to this total probability. 1: off."""
    top_n_sigma: float = -1.0
    """Keeps logits within this many standard deviations of the highest. 0 or less: off."""
    xtc_probability: float = Field(0.0, ge=0, le=1)
    """How often XTC drops all but the least likely of the tokens above its threshold."""
    xtc_threshold: float = Field(0.1, ge=0, le=1)
    """The probability from which XTC drops tokens. Above 0.5: off."""
    dynatemp_range: float = 0.0
    """The temperature moves this far either way, rising with the entropy. 0 or less: off."""
    dynatemp_exponent: float = Field(1.0, ge=0)
    """The power of the entropy that dynamic temperature follows."""
    adaptive_target: float = Field(-1.0, le=1)
    """The probability that adaptive_p aims for, where samplers lists it. Negative: off."""
    adaptive_decay: float = Field(0.9, ge=0, le=0.99)
    """How slowly adaptive_p forgets earlier tokens."""
    min_keep: int = Field(0, ge=0, le=_INT32)
    """typical_p, top_p, min_p and XTC leave at least this many tokens."""
    samplers: tuple[str, ...] | None = Field(None, max_length=32)
    """llama.cpp's samplers in the order that they apply. Those left out are off."""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    """Lowers tokens that have appeared."""
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    """Lowers tokens by how often they have appeared."""
    repeat_penalty: float = Field(1.0, gt=0)
    """Scales down recent tokens. 1: off."""
    repeat_last_n: int = Field(64, ge=-1, le=_INT32)
    """How many tokens count as recent. -1: all."""
    seed: int | None = None
    """Makes sampling repeatable."""
    max_tokens: int | None = Field(None, ge=1, le=_INT32)
    """The most tokens of a reply whose request sets no limit. Absent or -1: no limit."""
    stop: tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...] = Field(
        (), max_length=256
    )
    """The stop strings of a request that has none."""
    reasoning_budget: int | None = Field(None, ge=0, le=_INT32)
    """The reasoning is closed after this many tokens. Absent or -1: no limit."""
    dry_multiplier: float = Field(0.0, ge=0)
    """The strength of DRY, which penalises repeated sequences. 0: off."""
    dry_base: float = Field(1.75, ge=1)
    """How fast DRY's penalty grows with the repeat's length."""
    dry_allowed_length: int = Field(2, ge=1, le=_INT32)
    """Repeats shorter than this are free."""
    dry_penalty_last_n: int = Field(-1, ge=-1, le=_INT32)
    """How far back DRY looks. -1: everywhere."""
    dry_sequence_breakers: tuple[str, ...] = Field(
        ("\n", ":", '"', "*"), max_length=MAX_DRY_BREAKERS
    )
    """Texts that end a repeat."""
    mirostat: Literal[0, 1, 2] = 0
    """Mirostat's version. 0: off."""
    mirostat_tau: float = Field(5.0, gt=0)
    """The surprise that mirostat aims for."""
    mirostat_eta: float = Field(0.1, ge=0)
    """Mirostat's learning rate."""
    watermark: WatermarkConfig | None = None
    """Marks the output."""
    processors: tuple[ProcessorConfig, ...] = ()
    """Your own logits processors, in order."""

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("max_tokens", "reasoning_budget", mode="before")
    @classmethod
    def _unlimited(cls, value: object) -> object:
        return None if value == -1 else value

    @field_validator("samplers", mode="before", json_schema_input_type=list[str] | str | None)
    @classmethod
    def _read_samplers(cls, value: object) -> object:
        """A text is names with semicolons between them, or a letter for each."""
        if isinstance(value, str):
            spelled = value not in _SAMPLER_NAMES and set(value) <= SAMPLER_LETTERS.keys()
            value = [SAMPLER_LETTERS[each] for each in value] if spelled else value.split(";")
        if not isinstance(value, list | tuple):
            return value
        keys = [re.sub(r"[-_ ]", "", str(name).lower()) for name in value if name != ""]
        if not _SAMPLER_NAMES.keys() >= set(keys):
            raise ValueError(f"should name only {', '.join(SAMPLER_LETTERS.values())}")
        return [_SAMPLER_NAMES[key] for key in keys if _SAMPLER_NAMES[key]]


class Checkpoints(Section):
    main: str
    """org/repo:QUANT, org/repo:file.gguf, or a path relative to the recipe."""
    mmproj: str | None = None
    """The image projector, named in the same way."""


class Recipe(Section):
    model_name: str
    """The id that clients ask for. Absent: the file's stem."""
    checkpoints: Checkpoints
    aliases: tuple[str, ...] = ()
    """Other ids. "*" answers to every unknown id."""
    labels: tuple[str, ...] = ()
    """Free tags. mtp and dflash also select those drafters; embeddings and reranking, the task."""
    pinned: bool = False
    """Never unloaded to make room for another model."""
    system: str | None = None
    """The system message of a chat that has none."""
    recipe_options: RecipeOptions = RecipeOptions()
    sampling: SamplingConfig = SamplingConfig()
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    dropped: SkipJsonSchema[tuple[str, ...]] = Field((), exclude=True)
    """A sentence for each setting that was left out, and would change the answer or placement."""
