# FP8 as published needs about 640 GiB of RAM; with less, ktctl converts the experts to 4 bits (350 GiB).
# The dense layers take 18 GiB of VRAM.
model: deepseek-ai/DeepSeek-V3.2
context: 32k
