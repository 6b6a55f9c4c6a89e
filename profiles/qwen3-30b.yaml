# A good first model for a desktop: 32 GiB of RAM, with or without a GPU.
model: Qwen/Qwen3-30B-A3B-Instruct-2507
goal: speed     # 4-bit experts. `balanced` keeps BF16 where 64 GiB are free.
context: 32k
