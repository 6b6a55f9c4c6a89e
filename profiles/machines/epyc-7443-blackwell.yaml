# AVX2 only, and two GPUs: the machine of https://github.com/kvcache-ai/ktransformers/issues/2226.
cpu: {model: EPYC 7443, sockets: 2, physical_cores: 48, logical_cpus: 96, numa_nodes: 2, isa: [avx2]}
memory: {total_gib: 1024, peak_gb_s: 410}
gpus: [{name: Blackwell 32GB, count: 2, memory_gib: 32, compute_capability: 12.0, bandwidth_gb_s: 896}]
