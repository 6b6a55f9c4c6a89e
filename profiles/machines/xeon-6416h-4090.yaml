# Two AMX sockets and a 48 GB card: the machine of https://github.com/kvcache-ai/ktransformers/issues/1782.
cpu: {model: Xeon Gold 6416H, sockets: 2, physical_cores: 36, logical_cpus: 72, numa_nodes: 2, isa: [amx]}
memory: {total_gib: 1024, peak_gb_s: 614}
gpus: [{name: RTX 4090 48GB, memory_gib: 48, compute_capability: 8.9, bandwidth_gb_s: 1008}]
