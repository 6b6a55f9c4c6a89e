"""llama.cpp: `llama-server` on a GGUF file."""
