# Four GPUs of two sizes: the machine of https://github.com/ggml-org/llama.cpp/issues/11476.
cpu: {model: Threadripper PRO 7965WX, physical_cores: 24, logical_cpus: 48, isa: [avx512_bf16, avx512vbmi]}
memory: {total_gib: 512, peak_gb_s: 307}
gpus:
  - {name: RTX 3090 Ti, memory_gib: 24, compute_capability: 8.6, bandwidth_gb_s: 1008}
  - {name: RTX A4000, count: 3, memory_gib: 16, compute_capability: 8.6, bandwidth_gb_s: 448}
