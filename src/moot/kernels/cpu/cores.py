"""How many threads the process can keep busy."""

import math
from pathlib import Path

import psutil


def _quota(group: Path) -> float:
    """The cores' worth of time that one control group allows, in either version's files."""
    files = (group / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    match [word for file in files if file.exists() for word in file.read_text().split()]:
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return math.inf


def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest limit of this process's control group and its ancestors, in cores."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            quotas += [_quota(mount / controllers / ancestor) for ancestor in (group, *group.parents)]
    return min(quotas)


def available_cores() -> int:
    """One thread for each physical core, unless affinity or a quota allows fewer."""
    limits: list[float] = [psutil.cpu_count(logical=False) or psutil.cpu_count() or 1]
    if psutil.LINUX:
        limits += [len(psutil.Process().cpu_affinity()), cgroup_quota()]
    return max(1, int(min(limits)))
