"""Quantizes a few experts with kt-kernel. A script for the runtime's Python, where ktctl is not installed.

It loads the kernel without the rest of its package, which would import torch and ask for a GPU driver.
The kernel never frees a layer's weights, so a process does one job and ends.
"""

import ctypes
import importlib.util
import json
import mmap
import sys
from pathlib import Path
from typing import Any

_SMALLEST_CHUNK = 32


def load_extension() -> Any:
    """The build of kt-kernel that its own package would choose for this CPU."""
    package = importlib.util.find_spec("kt_kernel")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'kt_kernel'")
    spec = importlib.util.spec_from_file_location("detect", Path(package.origin).with_name("_cpu_detect.py"))
    assert spec is not None
    assert spec.loader is not None
    detect = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(detect)
    return detect.initialize()[0]


def quantize(job: dict[str, Any]) -> None:
    """Read all gates, then all ups, then all downs in bfloat16, and leave kt-kernel's files in `folder`."""
    extension = load_extension()
    layout = extension.WorkerPoolConfig()
    layout.subpool_count = len(job["nodes"])
    layout.subpool_numa_map = job["nodes"]
    layout.subpool_thread_count = [job["threads_per_pool"]] * len(job["nodes"])
    pools = extension.CPUInfer(layout)

    weights = mmap.mmap(job["descriptor"], 0)
    start = ctypes.addressof(ctypes.c_char.from_buffer(weights))
    config = extension.moe.MOEConfig(job["experts"], 1, job["hidden_size"], job["expert_width"])
    config.gate_proj, config.up_proj, config.down_proj = (start + n * len(weights) // 3 for n in range(3))
    config.layer_idx = 0
    config.pool = pools.backend_
    config.max_len = _SMALLEST_CHUNK
    config.save, config.load = True, False
    config.path = job["folder"]
    layer = getattr(extension.moe, job["kernel"])(config)
    order = (ctypes.c_int64 * job["experts"])(*range(job["experts"]))
    pools.submit(layer.load_weights_task(ctypes.addressof(order)))
    pools.sync()


if __name__ == "__main__":
    quantize(json.loads(sys.argv[1]))
