"""The nodes of a machine file: as listed there, or laid out evenly from its counts."""

from collections import Counter

from ktctl.documents.values import refusal
from ktctl.machine.hardware import Core, count_topology
from ktctl.machine.schema import CpuSection, MachineFile

CoresByNode = dict[int, tuple[Core, ...]]


def cores_by_node(file: MachineFile) -> CoresByNode:
    _refuse_repeats("node", [node.id for node in file.nodes])
    if any(node.cores for node in file.nodes):
        layout = _as_listed(file)
    elif ids := sorted(node.id for node in file.nodes):
        spread = _spread(file.cpu.model_copy(update={"numa_nodes": len(ids)}))
        layout = dict(zip(ids, spread.values(), strict=False))
    else:
        layout = _spread(file.cpu)
    for key, counted in count_topology(layout).items():
        if (stated := getattr(file.cpu, key)) not in (None, counted):
            other = "`nodes`" if file.nodes else "the other counts"
            fix = "Correct it, or remove `nodes` to have them made from the counts." if file.nodes else ""
            problem = f"{stated} does not agree with {other}, which make it {counted}."
            raise refusal(problem, fix or "Correct or remove it.", key=("cpu", key))
    return layout


def _refuse_repeats(what: str, ids: list[int]) -> None:
    for repeated, times in Counter(ids).items():
        if times > 1:
            raise refusal(f"{what} {repeated} is listed twice.", "List it once.", key=("nodes",))


def _as_listed(file: MachineFile) -> CoresByNode:
    _refuse_repeats("CPU", [cpu for node in file.nodes for core in node.cores for cpu in core.cpus])
    return {
        node.id: tuple(Core(tuple(sorted(core.cpus)), core.socket, core.kind) for core in node.cores)
        for node in sorted(file.nodes, key=lambda node: node.id)
    }


def _spread(cpu: CpuSection) -> CoresByNode:
    """Numbered as Linux does on most servers: every core's first CPU, then the second ones."""
    cores = cpu.physical_cores
    if cores is None:
        fix = "Add it, counting all sockets. For example, `physical_cores: 64`."
        raise refusal("this key is required.", fix, key=("cpu", "physical_cores"))
    sockets, logical = cpu.sockets or 1, cpu.logical_cpus or cores
    memory_only = cpu.numa_nodes_memory_only or 0
    with_cpus = cpu.numa_nodes_with_cpus or (cpu.numa_nodes - memory_only if cpu.numa_nodes else sockets)
    fast = cores - (cpu.efficiency_cores or 0) if cpu.performance_cores is None else cpu.performance_cores
    for key, value, lowest, highest in (
        ("sockets", sockets, 1, cores),
        ("logical_cpus", logical, cores, 8 * cores),
        ("numa_nodes", with_cpus, 1, cores),
        ("numa_nodes_memory_only", memory_only, 0, 1024),
        ("performance_cores", fast, 0, cores),
    ):
        if not lowest <= value <= highest:
            fix = f"Write {lowest} to {highest}. Counts are for the whole machine, not for each socket."
            raise refusal(f"{value} cannot go with {cores} physical cores.", fix, key=("cpu", key))
    nodes = max(cpu.numa_nodes or 0, with_cpus + memory_only)
    layout: dict[int, list[Core]] = {node: [] for node in range(nodes)}
    for index in range(cores):
        siblings = tuple(range(index, logical, cores))
        core = Core(siblings, index * sockets // cores, "performance" if index < fast else "efficiency")
        layout[index * with_cpus // cores].append(core)
    return {node: tuple(members) for node, members in layout.items()}
