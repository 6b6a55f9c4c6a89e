# A gaming desktop with two channels of DDR5.
cpu: {model: Ryzen 9 7950X, physical_cores: 16, logical_cpus: 32, isa: [avx512_bf16, avx512vbmi]}
memory: {total_gib: 64, peak_gb_s: 83}
gpus: [{name: RTX 4070, memory_gib: 12, compute_capability: 8.9, bandwidth_gb_s: 504}]
