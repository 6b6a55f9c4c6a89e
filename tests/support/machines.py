"""Machines to plan for."""

from ktctl.machine.loading import machine_from_data

AVX2 = ["avx2"]
AVX512 = ["avx512_bf16", "avx512vbmi"]
AMX = ["amx"]

RTX_3090 = {"name": "RTX 3090", "memory_gib": 24, "compute_capability": 8.6, "bandwidth_gb_s": 936}
RTX_4090 = {"name": "RTX 4090", "memory_gib": 24, "compute_capability": 8.9, "bandwidth_gb_s": 1008}
H100 = {"name": "H100", "memory_gib": 80, "compute_capability": 9.0}


def machine_data(*, cores=16, sockets=1, nodes=None, smt=2, isa=AVX2, ram_gib=128, gpus=(), **sections):
    cpu = {"sockets": sockets, "physical_cores": cores, "logical_cpus": smt * cores, "numa_nodes": nodes}
    return {
        "cpu": {"model": "Test CPU", **cpu, "isa": list(isa)},
        "memory": {"total_gib": ram_gib},
        "gpus": list(gpus),
        **sections,
    }


def make_machine(**description):
    return machine_from_data(machine_data(**description))
