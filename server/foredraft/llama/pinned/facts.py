"""What the pinned llama.cpp's source says. scripts/pin.py writes this file."""

BINDINGS_VERSION = "0.3.38"
GGML_VERSION = "1.0.0"

GGML_BACKEND_BUFFER_USAGE_WEIGHTS = 1
GGML_BACKEND_DEVICE_TYPE_CPU = 0
GGML_BACKEND_DEVICE_TYPE_GPU = 1
GGML_BACKEND_DEVICE_TYPE_IGPU = 2
GGML_LOG_LEVEL_CONT = 5
GGML_LOG_LEVEL_ERROR = 4
GGML_OP_ADD_ID = 3
GGML_OP_MUL_MAT_ID = 29

# A larger tensor, such as a table of per-layer embeddings, may be mapped in any mode.
LAZY_TENSOR_BYTES = 4294967296

# Their layers' inputs can be read.
LAYER_INPUT_ARCHITECTURES = frozenset({
    "bailingmoe3", "clover_moe", "deepseek4", "deepseek41", "flint", "gemma4", "gpt-oss", "granite",
    "granite_swa", "granitehybrid", "granitemoe", "graniteswitch", "hunyuan-dense", "hunyuan_vl",
    "k2-horizon", "lfm2", "lfm2moe", "lfm3", "llama", "llama-embed", "maion-coder", "mimo2",
    "minicpm", "minimax-01", "minimax-m2", "minimax-m3", "mistral-large4", "muse-glimmer",
    "muse-spark", "nanbeige", "nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe",
    "qwen3moe", "qwen3next", "qwen3tts", "qwen3vl", "qwen4exp", "ricursive", "sensenova_u1",
    "zaya1",
})  # fmt: skip

# So can their last layer's output, as the input of a layer after it.
LAST_LAYER_OUTPUT_ARCHITECTURES = frozenset({
    "deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe",
})  # fmt: skip

# Their last hidden state can be read.
HIDDEN_STATE_ARCHITECTURES = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek2-ocr", "deepseek32", "deepseek4", "dflash",
    "eagle3", "gemma4", "gemma4-assistant", "glm-dsa", "glm4moe", "glm5-next", "gpt-oss", "hy_v3",
    "mellum", "mimo2", "mistral4", "nemotron_h", "nemotron_h_moe", "qwen35", "qwen35moe",
    "qwen3next", "qwen4exp", "step35", "xing4_0",
})  # fmt: skip

# Their MTP layer runs.
MTP_ARCHITECTURES = frozenset({
    "bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe",
    "glm5-next", "hy_v3", "mellum", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next",
    "qwen4exp", "step35", "xing4_0",
})  # fmt: skip

# They may have more than one.
SEVERAL_MTP_LAYERS = frozenset({
    "hy_v3", "mimo2", "step35",
})  # fmt: skip

# They stay on the CPU.
INPUT_TENSORS = frozenset({
    "mask_embd", "masked_embd_centroids", "masked_embd_ordering", "per_layer_token_embd",
    "position_embd", "token_embd", "token_types", "value_embd",
})  # fmt: skip

# They go where the first layer does.
FIRST_LAYER_TENSORS = frozenset({
    "conv1d", "hrm.z_l_init", "nextn.pre_projection", "per_layer_model_proj", "per_layer_proj_norm",
    "res_scale_in", "rope_factors_long", "rope_factors_short", "rope_freqs", "token_embd_norm",
    "token_embd_proj",
})  # fmt: skip

# llama-server's flags that take no value.
SERVER_SWITCHES = frozenset({
    "--agent", "--allow-unauthenticated-tools", "--backend-sampling", "--cache-idle-slots",
    "--cache-list", "--cache-prompt", "--check-tensors", "--completion-bash", "--connect",
    "--cont-batching", "--context-shift", "--cors-credentials", "--cpu-moe", "--cpu-moe-draft",
    "--embd-gemma-default", "--embedding", "--embeddings", "--escape", "--fim-qwen-1.5b-default",
    "--fim-qwen-14b-spec", "--fim-qwen-30b-default", "--fim-qwen-3b-default",
    "--fim-qwen-7b-default", "--fim-qwen-7b-spec", "--gpt-oss-120b-default",
    "--gpt-oss-20b-default", "--help", "--ignore-eos", "--jinja", "--kv-offload", "--kv-unified",
    "--list-devices", "--log-disable", "--log-jsonl", "--log-prefix", "--log-timestamps",
    "--log-verbose", "--lora-init-without-apply", "--media-allow-private-urls", "--metrics",
    "--mmproj-auto", "--mmproj-offload", "--models-autoload", "--no-agent", "--no-cache-idle-slots",
    "--no-cache-prompt", "--no-cont-batching", "--no-context-shift", "--no-cors-credentials",
    "--no-escape", "--no-host", "--no-jinja", "--no-kv-offload", "--no-kv-unified",
    "--no-log-jsonl", "--no-log-prefix", "--no-log-timestamps", "--no-mmproj", "--no-mmproj-auto",
    "--no-mmproj-offload", "--no-models-autoload", "--no-op-offload", "--no-perf",
    "--no-prefill-assistant", "--no-reasoning-preserve", "--no-repack", "--no-skip-chat-parsing",
    "--no-slots", "--no-spec-draft-backend-sampling", "--no-ui", "--no-ui-mcp-proxy", "--no-warmup",
    "--no-webui", "--no-webui-mcp-proxy", "--offline", "--op-offload", "--perf",
    "--prefill-assistant", "--props", "--reasoning-preserve", "--repack", "--rerank", "--reranking",
    "--reuse-port", "--skip-chat-parsing", "--slots", "--spec-default",
    "--spec-draft-backend-sampling", "--spec-draft-cpu-moe", "--special", "--spm-infill",
    "--swa-full", "--ui", "--ui-mcp-proxy", "--ui-mcp-proxy-allow-private-urls", "--usage",
    "--verbose", "--version", "--vision-gemma-12b-default", "--vision-gemma-4b-default", "--warmup",
    "--webui", "--webui-mcp-proxy", "-ag", "-bs", "-cb", "-cl", "-cmoe", "-cmoed", "-e", "-h",
    "-kvo", "-kvu", "-nkvo", "-no-ag", "-no-kvu", "-nocb", "-nr", "-sp", "-v",
})  # fmt: skip

# Its other flags.
SERVER_OPTIONS = frozenset({
    "--adaptive-decay", "--adaptive-target", "--alias", "--api-key", "--api-key-file",
    "--api-prefix", "--batch-size", "--cache-ram", "--cache-reuse", "--cache-type-k",
    "--cache-type-k-draft", "--cache-type-v", "--cache-type-v-draft", "--chat-template",
    "--chat-template-file", "--chat-template-kwargs", "--checkpoint-min-step", "--connect-code",
    "--control-vector", "--control-vector-layer-range", "--control-vector-scaled", "--cors-headers",
    "--cors-methods", "--cors-origins", "--cpu-mask", "--cpu-mask-batch", "--cpu-mask-batch-draft",
    "--cpu-mask-draft", "--cpu-range", "--cpu-range-batch", "--cpu-range-draft", "--cpu-strict",
    "--cpu-strict-batch", "--cpu-strict-batch-draft", "--cpu-strict-draft", "--ctx-checkpoints",
    "--ctx-size", "--device", "--device-draft", "--docker-repo", "--draft", "--draft-max",
    "--draft-min", "--draft-n", "--draft-n-min", "--draft-p-min", "--draft-p-split",
    "--dry-allowed-length", "--dry-base", "--dry-multiplier", "--dry-penalty-last-n",
    "--dry-sequence-breaker", "--dynatemp-exp", "--dynatemp-range", "--embd-normalize", "--fit",
    "--fit-ctx", "--fit-target", "--flash-attn", "--frequency-penalty", "--gpu-layers",
    "--gpu-layers-draft", "--grammar", "--grammar-file", "--hf-file", "--hf-repo",
    "--hf-repo-draft", "--hf-token", "--host", "--image-max-tokens", "--image-min-tokens",
    "--json-schema", "--json-schema-file", "--keep", "--kv-unified-per-slot", "--lazy-mode",
    "--load-mode", "--log-colors", "--log-file", "--log-prompts-dir", "--log-verbosity",
    "--logit-bias", "--lookup-cache-dynamic", "--lookup-cache-static", "--lora", "--lora-scaled",
    "--main-gpu", "--mcp-servers-config", "--mcp-servers-json", "--media-path", "--min-p",
    "--mirostat", "--mirostat-ent", "--mirostat-lr", "--mmproj", "--mmproj-device", "--mmproj-url",
    "--model", "--model-draft", "--model-url", "--models-dir", "--models-max",
    "--models-memory-margin", "--models-preset", "--moe-cache-cpu-share", "--moe-cache-mib",
    "--mtmd-batch-max-tokens", "--n-cpu-ffn", "--n-cpu-moe", "--n-cpu-moe-draft", "--n-gpu-layers",
    "--n-gpu-layers-draft", "--n-predict", "--numa", "--override-kv", "--override-tensor",
    "--override-tensor-draft", "--parallel", "--path", "--ple", "--poll", "--poll-batch",
    "--poll-batch-draft", "--poll-draft", "--pooling", "--port", "--predict", "--presence-penalty",
    "--prio", "--prio-batch", "--prio-batch-draft", "--prio-draft", "--reasoning",
    "--reasoning-budget", "--reasoning-budget-message", "--reasoning-effort", "--reasoning-format",
    "--repeat-last-n", "--repeat-penalty", "--reverse-prompt", "--rope-freq-base",
    "--rope-freq-scale", "--rope-scale", "--rope-scaling", "--rpc", "--sampler-seq", "--samplers",
    "--sampling-seq", "--seed", "--shard", "--sleep-idle-seconds", "--slot-prompt-similarity",
    "--slot-save-path", "--spec-draft-cpu-mask", "--spec-draft-cpu-mask-batch",
    "--spec-draft-cpu-range", "--spec-draft-cpu-strict", "--spec-draft-cpu-strict-batch",
    "--spec-draft-device", "--spec-draft-hf", "--spec-draft-model", "--spec-draft-n-cpu-moe",
    "--spec-draft-n-max", "--spec-draft-n-min", "--spec-draft-n-ubatch", "--spec-draft-ncmoe",
    "--spec-draft-ngl", "--spec-draft-override-tensor", "--spec-draft-p-min",
    "--spec-draft-p-split", "--spec-draft-poll", "--spec-draft-poll-batch", "--spec-draft-prio",
    "--spec-draft-prio-batch", "--spec-draft-sampling", "--spec-draft-threads",
    "--spec-draft-threads-batch", "--spec-draft-type-k", "--spec-draft-type-v",
    "--spec-ngram-map-k-min-hits", "--spec-ngram-map-k-size-m", "--spec-ngram-map-k-size-n",
    "--spec-ngram-map-k4v-min-hits", "--spec-ngram-map-k4v-size-m", "--spec-ngram-map-k4v-size-n",
    "--spec-ngram-min-hits", "--spec-ngram-mod-n-match", "--spec-ngram-mod-n-max",
    "--spec-ngram-mod-n-min", "--spec-ngram-simple-min-hits", "--spec-ngram-simple-size-m",
    "--spec-ngram-simple-size-n", "--spec-ngram-size-m", "--spec-ngram-size-n", "--spec-synth-len",
    "--spec-synth-rates", "--spec-type", "--split-mode", "--sse-ping-interval", "--ssl-cert-file",
    "--ssl-key-file", "--swa-checkpoints", "--tags", "--temp", "--temperature", "--tensor-split",
    "--threads", "--threads-batch", "--threads-batch-draft", "--threads-draft", "--threads-http",
    "--timeout", "--tools", "--tools-runtime", "--top-k", "--top-n-sigma", "--top-nsigma",
    "--top-p", "--tts-lang", "--tts-voice", "--typical", "--typical-p", "--ubatch-size",
    "--ui-config", "--ui-config-file", "--verbosity", "--video-ffmpeg-dir", "--video-fps",
    "--video-timestamp-interval", "--webui-config", "--webui-config-file", "--xtc-probability",
    "--xtc-threshold", "--yarn-attn-factor", "--yarn-beta-fast", "--yarn-beta-slow",
    "--yarn-ext-factor", "--yarn-orig-ctx", "-C", "-Cb", "-Cbd", "-Cd", "-Cr", "-Crb", "-Crd", "-a",
    "-b", "-c", "-cms", "-cram", "-ctk", "-ctkd", "-ctv", "-ctvd", "-ctxcp", "-dev", "-devd", "-dr",
    "-fa", "-fit", "-fitc", "-fitt", "-hf", "-hfd", "-hff", "-hfr", "-hfrd", "-hft", "-j", "-jf",
    "-l", "-lcd", "-lcs", "-lm", "-lv", "-lzm", "-m", "-md", "-mg", "-mm", "-mmdev", "-mmu", "-mu",
    "-n", "-ncffn", "-ncmoe", "-ncmoed", "-ngl", "-ngld", "-np", "-ot", "-otd", "-r", "-rea", "-s",
    "-sm", "-sps", "-t", "-tb", "-tbd", "-td", "-to", "-ts", "-ub",
})  # fmt: skip
