"""Runs expert layers through kt-kernel's own loader, as SGLang does: `python kernel_layer.py < jobs.json`.

Each job runs in a fork, since the kernel has one pool a process and crashes on some shapes.
A job that survives saves its output as `result`.
"""

import functools
import json
import os
import resource
import sys

import numpy as np
import torch
from kt_kernel import KTMoEWrapper


def without_pinning(allocate):
    @functools.wraps(allocate)
    def unpinned(*arguments, pin_memory=False, **options):
        return allocate(*arguments, **options)

    return unpinned


def run(job):
    inputs = np.load(job["inputs"])
    states = torch.from_numpy(inputs["states"]).bfloat16()
    chosen, mix = torch.from_numpy(inputs["chosen"]), torch.from_numpy(inputs["mix"])
    layer = KTMoEWrapper(
        layer_idx=job["layer"],
        num_experts=job["experts"],
        num_experts_per_tok=chosen.shape[1],
        hidden_size=job["hidden"],
        moe_intermediate_size=job["width"],
        gpu_experts_mask=None,
        cpuinfer_threads=job["pools"],
        threadpool_count=job["pools"],
        numa_nodes=[0] * job["pools"],
        weight_path=job["weights"],
        chunked_prefill_size=job["chunk"],
        method=job["method"],
    )
    order = torch.arange(job["experts"])
    layer.load_weights(order)
    output, count = torch.zeros_like(states), torch.tensor([len(states)], dtype=torch.int32)
    pointers = (tensor.data_ptr() for tensor in (chosen, mix, states, output))
    layer.cpu_infer.submit(layer.moe.forward_task(count.data_ptr(), chosen.shape[1], *pointers, False))
    layer.cpu_infer.sync()
    np.save(job["result"], output.float().numpy())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    torch.empty, torch.zeros = without_pinning(torch.empty), without_pinning(torch.zeros)
    for job in json.load(sys.stdin):
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            run(job)
        except Exception as error:
            print(f"{job['method']}: {error}", file=sys.stderr)
        finally:
            os._exit(0)
