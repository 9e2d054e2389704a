"""A GGUF's weights, loaded onto chosen devices."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from foredraft.contracts.errors import ModelLoadError
from foredraft.llama import kernels, library
from foredraft.llama.devices import Device
from foredraft.llama.vocabulary import LlamaVocabulary

# Their caches hold compressed state that cannot be cut anywhere, though llama.cpp calls them
# neither recurrent nor hybrid.
_STATEFUL_ARCHITECTURES = ("deepseek4", "deepseek41")


class LlamaModel:
    def __init__(
        self,
        path: Path,
        devices: Sequence[Device] = (),
        gpu_layers: int = 0,
        *,
        load_mtp: bool = False,
        dry_run: bool = False,
    ) -> None:
        """With `dry_run` nothing is read or allocated, and contexts only report their sizes."""
        library.initialize()
        params = llama_cpp.llama_model_default_params()
        handles = (ctypes.c_void_p * (len(devices) + 1))(*(device.handle for device in devices))
        params.devices = ctypes.addressof(handles)
        params.n_gpu_layers = gpu_layers if devices else 0
        params.load_mtp = load_mtp
        kernels.prepare_model_params(params)
        if dry_run:
            params.no_alloc = True
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.path = path
        self.native = library.load_model(path, params)
        self.vocabulary = LlamaVocabulary(self.native)
        self.weight_bytes: int = llama_cpp.llama_model_size(self.native)
        self.parameters: int = llama_cpp.llama_model_n_params(self.native)
        self.layers: int = llama_cpp.llama_model_n_layer(self.native)
        self.all_layers: int = self.layers + llama_cpp.llama_model_n_layer_nextn(self.native)
        self.width: int = llama_cpp.llama_model_n_embd(self.native)
        # Of the last hidden state, which hyper-connections make wider than a layer's input.
        self.hidden_width: int = llama_cpp.llama_model_n_embd_out(self.native)
        self.trained_context: int = llama_cpp.llama_model_n_ctx_train(self.native)
        self.window: int = llama_cpp.llama_model_n_swa(self.native)
        self.recurrent = bool(
            llama_cpp.llama_model_is_recurrent(self.native)
            or llama_cpp.llama_model_is_hybrid(self.native)
            or self.vocabulary.architecture in _STATEFUL_ARCHITECTURES
        )

    def check_generates_text(self) -> None:
        causal = self.vocabulary.metadata(f"{self.vocabulary.architecture}.attention.causal")
        if (
            causal == "false"
            or llama_cpp.llama_model_has_encoder(self.native)
            or llama_cpp.llama_model_is_diffusion(self.native)
        ):
            raise ModelLoadError(
                f"{self.path.name} is a {self.vocabulary.architecture} model, which does not "
                "generate text token by token. Use a decoder-only language model."
            )

    def close(self) -> None:
        llama_cpp.llama_model_free(self.native)
