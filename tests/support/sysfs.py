"""Small copies of /sys and /proc."""

from ktctl.machine.cpulist import format_cpulist

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"
KB_PER_GIB = 1 << 20


def write_files(root, files):
    """A value of None deletes the file."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_text(f"{content}\n")
    return root


def meminfo(prefix="", **gib):
    names = {"cache": "Inactive(file)"}
    return "\n".join(
        f"{prefix}{names.get(name, name)}:   {size * KB_PER_GIB} kB" for name, size in gib.items()
    )


def write_snapshot(root, *, sockets=2, nodes=2, cores=8, smt=2, flags="sse4_2 avx avx2 fma f16c"):
    """Each node has 64 GiB: 32 free, 16 of file cache and 16 in use."""
    files = {
        "proc/cpuinfo": f"processor\t: 0\nmodel name\t: Intel(R) Xeon(R) Test @ 2GHz\nflags\t\t: {flags}",
        "proc/meminfo": meminfo(
            MemTotal=64 * nodes, MemFree=32 * nodes, MemAvailable=48 * nodes, SwapTotal=2
        ),
        f"{CPU}/online": f"0-{cores * smt - 1}",
        f"{NODE}/online": f"0-{nodes - 1}",
    }
    for cpu in range(cores * smt):
        core = cpu % cores
        files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = format_cpulist(
            range(core, cores * smt, cores)
        )
        files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = core * sockets // cores
    for node in range(nodes):
        cpus = (cpu for cpu in range(cores * smt) if cpu % cores * nodes // cores == node)
        files[f"{NODE}/node{node}/cpulist"] = format_cpulist(cpus)
        files[f"{NODE}/node{node}/meminfo"] = meminfo(f"Node {node} ", MemTotal=64, MemFree=32, cache=16)
    return write_files(root, files)
