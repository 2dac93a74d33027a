"""Holds a job against the limits of its partition."""

from __future__ import annotations

import math
from collections.abc import Mapping

from hpcdl.cluster import time_limit
from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.sites.schema import Partition
from hpcdl.cluster.slurm.directives import Directives
from hpcdl.cluster.submit.directives import Shape
from hpcdl.common.wording import counted, nearest


def check(
    directives: Directives, shape: Shape, partitions: Mapping[str, Partition], source: str
) -> None:
    """A job that names several partitions has to fit one. `source` is who knows them."""
    wanted = directives.get("partition")
    if not (wanted and partitions):
        return
    names = wanted.split(",")
    for name in names:
        if name not in partitions:
            raise ClusterError(f"{source} has no partition {name!r}; {nearest(name, partitions)}")
    excesses = {name: _excess(directives, shape, each) for name, each in partitions.items()}
    if all(excesses[name] for name in names):
        roomier = ", ".join(name for name, excess in excesses.items() if not excess)
        elsewhere = f", or use --partition {roomier.replace(', ', ' or ')}" if roomier else ""
        raise ClusterError(f"partition {names[0]} {excesses[names[0]]}{elsewhere}")


def _excess(directives: Directives, shape: Shape, partition: Partition) -> str:
    nodes = int(directives.get("nodes") or 1)
    if 0 < partition.max_nodes < nodes:
        most = partition.max_nodes
        return f"allows {counted(most, 'node')}, not {nodes}; give -N {most}"
    if 0 <= partition.gpus_per_node < shape.gpus:
        most = partition.gpus_per_node
        return f"has {counted(most, 'GPU')} a node, not {shape.gpus}; give --gpus-per-node {most}"
    cpus = int(directives.get("ntasks-per-node") or 1) * int(directives.get("cpus-per-task") or 1)
    if 0 < partition.cpus_per_node < cpus and "overcommit" not in directives:
        most = partition.cpus_per_node
        each = most // (shape.ranks or 1)
        cure = f"-c {each}" if each else f"--ntasks-per-node {most}"
        return f"has {counted(most, 'CPU')} a node, not {cpus}; give {cure}"
    longest, time = str(partition.max_time), directives.get("time")
    if time and 0 < time_limit.minutes_in(longest) < (time_limit.minutes_in(time) or math.inf):
        return (
            f"allows {time_limit.in_words(longest)}, not {time_limit.in_words(time)}; "
            f"give -t {longest} (with --requeue to go on from a checkpoint)"
        )
    return ""
