"""Counts the CPUs that this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# The files that hold a quota and its period, by controller: "" in cgroup v2, and "cpu" in v1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def available_cpus() -> int:
    """The size of the affinity mask, capped by any cgroup CPU quota."""
    counts = [len(os.sched_getaffinity(0))]
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            for controller in _QUOTA_FILES.keys() & controllers.split(","):
                for level in (own := Path(group.lstrip("/")), *own.parents):
                    files = [_CGROUPS / controller / level / n for n in _QUOTA_FILES[controller]]
                    with suppress(OSError, ValueError):  # "max" means no quota
                        quota, period = map(int, " ".join(map(Path.read_text, files)).split())
                        counts.append(math.ceil(quota / period))
    return min(count for count in counts if count > 0)  # -1 means no quota too
