"""llama-server's flags, and the recipe keys that they set. Published recipes use flags that
llama.cpp has since renamed, so the old names are here too.

It imports nothing of the project's, since the command line reads it before anything else.
"""

from typing import Any

Key = tuple[str, ...]

_SAMPLING, _OPTIONS, _SPECULATION = "sampling", "recipe_options", "speculative_config"
_DRAFTERS = (_SPECULATION, "drafters")
_TEMPLATE_VARIABLES = (_OPTIONS, "chat_template_kwargs")
# llama.cpp's --spec-draft-* bounds hold for every draft model and head, and for no other drafter.
MODEL_DRAFTERS = "draft-*"

_ONE_VALUE: dict[Key, dict[str, str]] = {
    (): {"aliases": "-a --alias"},
    ("checkpoints",): {"mmproj": "-mm --mmproj -mmu --mmproj-url"},
    (_SAMPLING,): {
        "temperature": "--temp --temperature",
        "top_p": "--top-p",
        "top_k": "--top-k",
        "min_p": "--min-p",
        "typical_p": "--typical --typical-p",
        "top_n_sigma": "--top-nsigma --top-n-sigma",
        "xtc_probability": "--xtc-probability",
        "xtc_threshold": "--xtc-threshold",
        "dynatemp_range": "--dynatemp-range",
        "dynatemp_exponent": "--dynatemp-exp",
        "adaptive_target": "--adaptive-target",
        "adaptive_decay": "--adaptive-decay",
        "samplers": "--samplers --sampler-seq --sampling-seq",
        "presence_penalty": "--presence-penalty",
        "frequency_penalty": "--frequency-penalty",
        "repeat_penalty": "--repeat-penalty",
        "repeat_last_n": "--repeat-last-n",
        "seed": "-s --seed",
        "max_tokens": "-n --predict --n-predict",
        "stop": "-r --reverse-prompt",
        "reasoning_budget": "--reasoning-budget",
        "dry_multiplier": "--dry-multiplier",
        "dry_base": "--dry-base",
        "dry_allowed_length": "--dry-allowed-length",
        "dry_penalty_last_n": "--dry-penalty-last-n",
        "dry_sequence_breakers": "--dry-sequence-breaker",
        "mirostat": "--mirostat",
        "mirostat_tau": "--mirostat-ent",
        "mirostat_eta": "--mirostat-lr",
    },
    (_OPTIONS,): {
        "ctx_size": "-c --ctx-size",
        "parallel": "-np --parallel",
        "device": "-dev --device",
        "gpu_layers": "-ngl --gpu-layers --n-gpu-layers",
        "cpu_moe_layers": "-ncmoe --n-cpu-moe",
        "expert_cache_mb": "--moe-cache-mib",
        "expert_cache_cpu_share": "--moe-cache-cpu-share",
        "tensor_overrides": "-ot --override-tensor",
        "tensor_split": "-ts --tensor-split",
        "split_mode": "-sm --split-mode",
        "main_gpu": "-mg --main-gpu",
        "gpu_margin_mb": "-fitt --fit-target",
        "rpc_servers": "--rpc",
        "mmap": "-lm --load-mode",
        "lora": "--lora --lora-scaled",
        "rope_scaling": "--rope-scaling",
        "rope_freq_base": "--rope-freq-base",
        "rope_freq_scale": "--rope-freq-scale --rope-scale",
        "yarn_orig_ctx": "--yarn-orig-ctx",
        "yarn_ext_factor": "--yarn-ext-factor",
        "yarn_attn_factor": "--yarn-attn-factor",
        "yarn_beta_fast": "--yarn-beta-fast",
        "yarn_beta_slow": "--yarn-beta-slow",
        "pooling": "--pooling",
        "flash_attn": "-fa --flash-attn",
        "threads": "-t --threads",
        "batch_size": "-b --batch-size",
        "ubatch_size": "-ub --ubatch-size",
        "cache_type_k": "-ctk --cache-type-k",
        "cache_type_v": "-ctv --cache-type-v",
        "cache_ram_mb": "-cram --cache-ram",
        "idle_unload_seconds": "--sleep-idle-seconds",
        "chat_template": "--chat-template --chat-template-file",
        "chat_template_kwargs": "--chat-template-kwargs",
    },
    _TEMPLATE_VARIABLES: {
        "enable_thinking": "-rea --reasoning",
        "reasoning_effort": "--reasoning-effort",
    },
    (_SPECULATION,): {
        "spec_type": "--spec-type",
        "draft_model": "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft "
        "--spec-draft-hf",
        "draft_device": "-devd --device-draft --spec-draft-device",
        "draft_gpu_layers": "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
        "ngram_size_n": "--spec-ngram-size-n",
        "ngram_size_m": "--spec-ngram-size-m",
        "ngram_min_hits": "--spec-ngram-min-hits",
        "draft_min": "--draft-min --draft-n-min",
        "draft_max": "--draft --draft-n --draft-max",
        "draft_p_min": "--draft-p-min --spec-draft-p-min",
    },
    (*_DRAFTERS, MODEL_DRAFTERS): {
        "draft_min": "--spec-draft-n-min",
        "draft_max": "--spec-draft-n-max",
    },
    (*_DRAFTERS, "ngram-mod"): {
        "ngram_size_n": "--spec-ngram-mod-n-match",
        "draft_min": "--spec-ngram-mod-n-min",
        "draft_max": "--spec-ngram-mod-n-max",
    },
    **{
        (*_DRAFTERS, name): {
            "ngram_size_n": f"--spec-{name}-size-n",
            "ngram_size_m": f"--spec-{name}-size-m",
            "ngram_min_hits": f"--spec-{name}-min-hits",
        }
        for name in ("ngram-simple", "ngram-map-k", "ngram-map-k4v")
    },
}
FLAGS: dict[str, Key] = {
    flag: (*section, name)
    for section, names in _ONE_VALUE.items()
    for name, flags in names.items()
    for flag in flags.split()
}

# Flags without a value, and what they set.
_SWITCHES: dict[str, dict[Key, Any]] = {
    "-cmoe --cpu-moe": {(_OPTIONS, "cpu_moe_layers"): "all"},
    "--mlock": {(_OPTIONS, "mlock"): True},
    "--mmap": {(_OPTIONS, "mmap"): True},
    "--no-mmap": {(_OPTIONS, "mmap"): False},
    "--embedding --embeddings": {(_OPTIONS, "task"): "embed"},
    "--rerank --reranking": {(_OPTIONS, "pooling"): "rank"},
    "--mmproj-auto": {(_OPTIONS, "mmproj_auto"): True},
    "--no-mmproj --no-mmproj-auto": {
        (_OPTIONS, "mmproj_auto"): False,
        ("checkpoints", "mmproj"): None,
    },
    "--reasoning-preserve": {(*_TEMPLATE_VARIABLES, "preserve_reasoning"): True},
    "--no-reasoning-preserve": {(*_TEMPLATE_VARIABLES, "preserve_reasoning"): False},
    "--spec-default": {
        (_SPECULATION, "spec_type"): ["ngram-mod"],
        (*_DRAFTERS, "ngram-mod", "ngram_size_n"): 24,
        (*_DRAFTERS, "ngram-mod", "draft_min"): 48,
        (*_DRAFTERS, "ngram-mod", "draft_max"): 64,
    },
    # Foredraft always does what these ask.
    "--jinja --no-context-shift -cb --cont-batching --metrics -kvu --kv-unified --cache-prompt "
    "--webui --ui --kv-offload -kvo --no-prefill-assistant --slots": {},
}
SWITCHES = {flag: keys for flags, keys in _SWITCHES.items() for flag in flags.split()}


def _counted(without_value: str, with_value: str) -> dict[str, int]:
    return dict.fromkeys(without_value.split(), 0) | dict.fromkeys(with_value.split(), 1)


# Both tables give the number of values. These change neither the answer nor the placement.
HARMLESS = _counted(
    "--no-webui --no-ui --no-slots --props --warmup --no-warmup --perf --no-perf -v "
    "--verbose --log-verbose --log-disable --log-prefix --no-log-prefix --log-timestamps "
    "--no-log-timestamps --swa-full -no-kvu --no-kv-unified -nocb --no-cont-batching --repack -nr "
    "--no-repack --check-tensors --cache-idle-slots --no-cache-idle-slots -bs --backend-sampling "
    "--direct-io --no-direct-io --no-cache-prompt --mmproj-offload --op-offload",
    "--keep --cache-reuse -ctxcp --ctx-checkpoints --swa-checkpoints -cms --checkpoint-min-step "
    "-sps --slot-prompt-similarity --slot-save-path -tb --threads-batch --threads-http -to "
    "--timeout --prio --prio-batch --poll --poll-batch --cpu-strict -C --cpu-mask -Cr --cpu-range "
    "--numa -lv --verbosity --log-verbosity --log-colors --log-file -dt --defrag-thold --tags -td "
    "--threads-draft --spec-draft-threads -cd --ctx-size-draft --draft-p-split "
    "--spec-draft-p-split --host --port -fit --fit",
)
# These do, and so does any flag that no table here knows.
UNSUPPORTED = _counted(
    "--context-shift --no-jinja --ignore-eos -nkvo --no-kv-offload --no-op-offload --no-host "
    "--no-mmproj-offload --spm-infill -sp --special --prefill-assistant --skip-chat-parsing "
    "--lora-init-without-apply -cmoed --cpu-moe-draft --spec-draft-cpu-moe",
    "-l --logit-bias --grammar --grammar-file -j --json-schema -jf "
    "--json-schema-file --override-kv --control-vector "
    "--control-vector-scaled --reasoning-format --reasoning-budget-message --attention "
    "--image-min-tokens --image-max-tokens -mmdev --mmproj-device -ncffn --n-cpu-ffn "
    "-fitc --fit-ctx -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd "
    "--cache-type-v-draft --spec-draft-type-v -otd --override-tensor-draft "
    "--spec-draft-override-tensor -ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe",
)
SWITCH_WORDS = {
    **dict.fromkeys(("on", "true", "enabled", "1"), True),
    **dict.fromkeys(("off", "false", "disabled", "0"), False),
    **dict.fromkeys(("auto", "-1"), None),
}
PATH_FLAGS = ("-m", "--model", "-mu", "--model-url")
REPO_FLAGS, FILE_FLAGS = ("-hf", "-hfr", "--hf-repo"), ("-hff", "--hf-file")
# How many values each known flag takes.
VALUE_COUNTS = {
    **HARMLESS,
    **UNSUPPORTED,
    **dict.fromkeys(SWITCHES, 0),
    **dict.fromkeys((*FLAGS, *PATH_FLAGS, *REPO_FLAGS, *FILE_FLAGS), 1),
}


def is_for_one_model(flag: str) -> bool:
    return FLAGS.get(flag, ("",))[-1] in ("aliases", "mmproj", "lora", "draft_model")
