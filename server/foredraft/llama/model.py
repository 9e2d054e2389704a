"""A GGUF's weights, loaded onto chosen devices."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from foredraft.contracts.errors import ModelLoadError
from foredraft.contracts.gguf_header import parts, read_header
from foredraft.contracts.model import LoraAdapter
from foredraft.contracts.recipe import RecipeOptions
from foredraft.llama import kernels, library, thread_pool
from foredraft.llama.devices import Device
from foredraft.llama.pinned.facts import LAZY_TENSOR_BYTES
from foredraft.llama.split import BY_FREE_MEMORY, NO_TENSOR, Split
from foredraft.llama.vocabulary import LlamaVocabulary
from foredraft.llama.watched_file import WatchedFile
from foredraft.platform.limits import usable_cores
from foredraft.platform.memory import address_space_left

# The recipe and llama_context_params give these the same names.
_ROPE_SETTINGS = (
    "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor",
    "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip
_MAPPING_MODES = (
    llama_cpp.LLAMA_LOAD_MODE_AUTO,
    llama_cpp.LLAMA_LOAD_MODE_MMAP,
    llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
)


class LlamaModel:
    def __init__(
        self,
        path: Path,
        devices: Sequence[Device] = (),
        gpu_layers: int = 0,
        *,
        split: Split = BY_FREE_MEMORY,
        options: RecipeOptions | None = None,
        paged: bool = False,
        load_mtp: bool = False,
        dry_run: bool = False,
    ) -> None:
        """Of `options` it takes mmap, mlock, threads and the RoPE settings. `paged` weights stay in
        the file's own pages, which the system may drop. With `dry_run` nothing is read or
        allocated, and contexts only report their sizes."""
        library.initialize()
        self._options = options or RecipeOptions()
        self._adapters: list[tuple[int, float]] = []
        params = llama_cpp.llama_model_default_params()
        # llama.cpp keeps pointers into these for as long as the model lives.
        self._arrays = split.fill(params, devices)
        params.n_gpu_layers = gpu_layers if devices else 0
        params.load_mtp = load_mtp
        params.load_mode = _load_mode(self._options, paged)
        if paged:
            # Repacking would copy them.
            params.use_extra_bufts = False
        else:
            kernels.prepare_model_params(params)
        if ours := kernels.active_library():
            ours.set_pack_threads(self._options.threads or usable_cores())
        if self._options.mmap:
            # The kernels would rather not have the file mapped beside their repacked copy.
            params.load_mode = _load_mode(self._options, paged)
        if dry_run:
            params.no_alloc = True
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.path = path
        self.repacks: bool = params.use_extra_bufts
        self.log: list[str] = []
        with library.listening(self.log.append):
            self.native = library.load_model(path, params)
        self.mapped_files = [] if dry_run else _mapped_files(path, params.load_mode)
        self.vocabulary = LlamaVocabulary(self.native)
        self.weight_bytes: int = llama_cpp.llama_model_size(self.native)
        self.parameters: int = llama_cpp.llama_model_n_params(self.native)
        self.layers: int = llama_cpp.llama_model_n_layer(self.native)
        self.all_layers: int = self.layers + llama_cpp.llama_model_n_layer_nextn(self.native)
        spills = any(not each.device and each != NO_TENSOR for each in split.overrides)
        self._computes_on_cpu = not dry_run and (spills or params.n_gpu_layers <= self.all_layers)
        self.width: int = llama_cpp.llama_model_n_embd(self.native)
        # Of the last hidden state, which hyper-connections make wider than a layer's input.
        self.hidden_width: int = llama_cpp.llama_model_n_embd_out(self.native)
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(self.native)
        self.window: int = llama_cpp.llama_model_n_swa(self.native)
        self.recurrent = bool(
            llama_cpp.llama_model_is_recurrent(self.native)
            or llama_cpp.llama_model_is_hybrid(self.native)
        )

    def set_threads(
        self, context: llama_cpp.llama_context_p, threads: int, batch_threads: int
    ) -> None:
        llama_cpp.llama_set_n_threads(context, threads, batch_threads)
        # A pool wakes all its threads for any graph, even a lone lookup of embeddings.
        if self._computes_on_cpu:
            thread_pool.attach(context, threads, batch_threads)

    def check_files(self) -> None:
        """Call it between a pass and any use of its results."""
        for file in self.mapped_files:
            file.check()

    def check_generates_text(self) -> None:
        if (
            self.vocabulary.setting("attention.causal") == "false"
            or llama_cpp.llama_model_has_encoder(self.native)
            or llama_cpp.llama_model_is_diffusion(self.native)
        ):
            raise ModelLoadError(
                f"{self.path.name} is a {self.vocabulary.architecture} model, which does not "
                "generate text token by token. Use a decoder-only language model."
            )

    def add_adapter(self, adapter: LoraAdapter) -> None:
        """Contexts made from now on apply it."""
        library.take_errors()
        native = llama_cpp.llama_adapter_lora_init(self.native, os.fsencode(adapter.path))
        if not native:
            raise ModelLoadError(
                f"Cannot apply the LoRA adapter {adapter.path} to {self.path.name}: "
                f"{library.take_errors()}"
            )
        address = ctypes.cast(native, ctypes.c_void_p).value or 0
        count = library.ggml(
            "llama_adapter_get_alora_n_invocation_tokens", ctypes.c_uint64, ctypes.c_void_p
        )
        if count(address):
            raise ModelLoadError(
                f"{adapter.path.name} is an activated LoRA, which applies only after its "
                "invocation tokens. Foredraft applies an adapter to every token."
            )
        self._adapters.append((address, adapter.scale))

    def new_context(self, params: llama_cpp.llama_context_params) -> llama_cpp.llama_context_p:
        """A context with the recipe's RoPE settings and the adapters."""
        if kind := self._options.rope_scaling:
            params.rope_scaling_type = getattr(llama_cpp, f"LLAMA_ROPE_SCALING_TYPE_{kind.upper()}")
        for name in _ROPE_SETTINGS:
            if (value := getattr(self._options, name)) is not None:
                setattr(params, name, value)
        library.take_errors()
        context: llama_cpp.llama_context_p | None
        context = llama_cpp.llama_init_from_model(self.native, params)
        if context is None:
            raise ModelLoadError(
                f"Cannot create a context of {params.n_ctx} tokens for {self.path.name}: "
                f"{library.take_errors()}"
            )
        self.set_threads(context, params.n_threads, params.n_threads_batch)
        if count := len(self._adapters):
            addresses, scales = zip(*self._adapters, strict=True)
            pointer, size = ctypes.c_void_p, ctypes.c_size_t
            library.ggml("llama_set_adapters_lora", None, pointer, pointer, size, pointer)(
                context, (pointer * count)(*addresses), count, (ctypes.c_float * count)(*scales)
            )
        return context

    def close(self) -> None:
        llama_cpp.llama_model_free(self.native)


def _mapped_files(path: Path, load_mode: int) -> list[WatchedFile]:
    def has_lazy_tensor(file: Path) -> bool:
        return file.stat().st_size > LAZY_TENSOR_BYTES and any(
            tensor.size > LAZY_TENSOR_BYTES for tensor in read_header(file).tensors.values()
        )

    files = map(Path, parts(str(path)))
    return [WatchedFile(f) for f in files if load_mode in _MAPPING_MODES or has_lazy_tensor(f)]


def _load_mode(options: RecipeOptions, paged: bool) -> int:
    # A mapped file takes address space beside the repacked or offloaded copy of its weights.
    mmap = False if options.mmap is None and address_space_left() is not None else options.mmap
    mode: int = llama_cpp.LLAMA_LOAD_MODE_AUTO
    if paged:
        mode = llama_cpp.LLAMA_LOAD_MODE_MMAP
    elif options.mlock:
        mode = llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK if mmap else llama_cpp.LLAMA_LOAD_MODE_MLOCK
    elif mmap is not None:
        mode = llama_cpp.LLAMA_LOAD_MODE_MMAP if mmap else llama_cpp.LLAMA_LOAD_MODE_NONE
    return mode
