"""Checks that an allocation fits in host memory before it is made."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from axolotl_jax.errors import InsufficientMemoryError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
# By controller name, which is empty in cgroup v2: the limit file, the usage file, and the reclaimable statistic.
CGROUP_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_memory_bytes() -> int:
    """Returns how much this process can allocate without swapping or exceeding a ulimit or its container's limit."""
    headrooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in (psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data):
            limit, _ = process.rlimit(resource)
            if limit != psutil.RLIM_INFINITY:
                headrooms.append(limit - used_bytes)
        headrooms.extend(_iter_cgroup_headrooms())
    return max(min(headrooms), 0)


def check_memory(required_bytes: float, description: str) -> None:
    """Raises `InsufficientMemoryError` if `required_bytes` are not available. `description` names what needs them."""
    available_bytes = get_available_memory_bytes()
    if required_bytes > available_bytes:
        raise InsufficientMemoryError(
            f"{description} needs about {required_bytes / 1e9:.3g} GB of memory, "
            f"and {available_bytes / 1e9:.3g} GB is available"
        )


def _iter_cgroup_headrooms() -> Iterator[int]:
    """Yields the unused bytes of each memory limit of this process's control group and its ancestors."""
    memberships = CGROUP_MEMBERSHIP_PATH.read_text().splitlines() if CGROUP_MEMBERSHIP_PATH.exists() else []
    for membership in memberships:
        _, controller, group_name = membership.split(":", 2)
        if controller not in CGROUP_MEMORY_FILES:
            continue
        limit_name, usage_name, reclaimable_name = CGROUP_MEMORY_FILES[controller]
        group = Path(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = CGROUP_ROOT / controller / ancestor
            # A container does not see every level, and the limit of an unlimited group is the word "max".
            with suppress(OSError, ValueError):
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                used_bytes = int((directory / usage_name).read_text()) - int(statistics.get(reclaimable_name, 0))
                yield int((directory / limit_name).read_text()) - used_bytes
