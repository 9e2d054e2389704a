"""All that is tied to the pinned llama.cpp. docs/llama-cpp.md says how to move the pin."""
