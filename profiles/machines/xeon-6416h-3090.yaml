# A GPU without FP8 units: the machine of https://github.com/kvcache-ai/ktransformers/issues/1692.
cpu: {model: Xeon Gold 6416H, sockets: 1, physical_cores: 18, logical_cpus: 36, numa_nodes: 1, isa: [amx]}
memory: {total_gib: 768, peak_gb_s: 307}
gpus: [{name: RTX 3090, memory_gib: 24, compute_capability: 8.6, bandwidth_gb_s: 936}]
