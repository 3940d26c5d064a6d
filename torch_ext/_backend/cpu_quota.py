"""The number of cores that a container lets this process keep busy."""

import contextlib
import math
from pathlib import Path

UNLIMITED = 1 << 20


def _quota_in(folder: Path) -> float:
    # cgroup v2 has both numbers in one file, and v1 a file for each. Without a limit the first is "max" or -1.
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0 < period:
                return quota / period
    return UNLIMITED


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the smallest quota of the process's control groups and their parents, in cores, rounded up.

    Threads that spin use up a quota, after which all of them are stopped until the next period.
    """
    quota: float = UNLIMITED
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(group.lstrip("/"))
            quota = min(quota, *(_quota_in(root / controllers / folder) for folder in (own, *own.parents)))
    return math.ceil(quota)
