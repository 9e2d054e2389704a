"""The reader lives in `foredraft.contracts.gguf_header`."""

from foredraft.contracts.gguf_header import GgufHeader, TensorInfo, read_header

__all__ = ["GgufHeader", "TensorInfo", "read_header"]
