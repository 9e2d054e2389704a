"""GGUFs to offer as drafts."""

import struct

import gguf
import numpy as np


def write_gguf(path, architecture):
    """A sound header around no model."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tensor("weights", np.zeros((64, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_other_token(model, path):
    """A copy of the model in which the token " function" is spelled otherwise."""
    token, other = "Ġfunction".encode(), "Ġfunctiqn".encode()
    length = struct.pack("<Q", len(token))
    path.write_bytes(model.read_bytes().replace(length + token, length + other, 1))
    return path
