"""The cgroups whose limits bind this process, in either version of the kernel's interface."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def folders(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    """This process's own cgroup and those above it. In a container only the topmost may exist."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = mount / controller if controllers else mount
            own = top / path.lstrip("/")
            yield from (folder for folder in (own, *own.parents) if folder.is_relative_to(top))


def cpu_quotas() -> Iterator[float]:
    """In cores. A container's quota leaves all the machine's cores visible."""
    for folder in folders("cpu", MEMBERSHIP, MOUNT):
        files = (folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match " ".join(file.read_text() for file in files if file.exists()).split():
            case [quota, period] if quota.isdigit():  # else "max" or -1
                yield int(quota) / int(period)
