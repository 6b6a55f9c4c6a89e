# A published GGUF needs no conversion, and only the files of this type are downloaded (377 GiB).
model: unsloth/DeepSeek-R1-GGUF
backend: llama.cpp
context: 32k
placement:
  method: Q4_K_M    # UD-Q2_K_XL takes 212 GiB, and answers less well.
