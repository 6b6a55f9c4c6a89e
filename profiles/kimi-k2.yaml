# A trillion parameters: 1 TiB of RAM in FP8 as published, or about 550 GiB in 4 bits.
model: moonshotai/Kimi-K2-Instruct
context: 32k
trust_remote_code: true   # Its tokenizer is Python code in the model's repository.
