# A coding agent's model, for a server with 512 GiB of RAM and a 24 GiB GPU or more.
# The FP8 release halves both the download and the dense layers that the GPU must hold.
model: Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8
goal: speed
context: 32k    # Agents gain from more; `ktctl plan` says how much fits.
