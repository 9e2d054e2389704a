"""The only importer of llama_cpp."""

from foredraft.platform.libraries import load_cuda_runtime

# Importing the bindings loads llama.cpp, and with it all that it links.
load_cuda_runtime("llama_cpp")
