# Sub-NUMA clustering makes eight nodes, which few expert widths divide into for KTransformers.
# The machine of https://github.com/kvcache-ai/ktransformers/issues/1777, with 512 GiB of RAM assumed.
cpu: {model: Xeon Max 9468, sockets: 2, physical_cores: 96, logical_cpus: 192, numa_nodes: 8, isa: [amx]}
memory: {total_gib: 512, peak_gb_s: 614}
gpus: [{name: RTX 3080, memory_gib: 10, compute_capability: 8.6, bandwidth_gb_s: 760}]
