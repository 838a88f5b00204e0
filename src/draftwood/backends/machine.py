"""What this process may really use: a container often shows more cores and memory than it is allowed."""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil

from draftwood.core.errors import DraftwoodError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
MAX_THREADS = 1024
# A slower core takes fewer tasks, but every barrier waits for its last one. One below this share is no help.
_LEAST_CAPACITY = 0.4
chosen_threads = ContextVar[int | None]("chosen_threads", default=None)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(controller: str) -> list[Path]:
    """This process's groups and their ancestors, in cgroups v1 and v2. Any of them may set a limit."""
    folders = []
    for line in _words(_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            folders += [_CGROUPS / controllers / level for level in (own, *own.parents)]
    return folders


def _physical_cores() -> int:
    """Those that are not much slower than the best."""
    if sys.platform == "darwin":
        asked = subprocess.run(
            ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True, check=False
        )
        if not asked.returncode:
            return int(asked.stdout)
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    folders = [_CPUS / f"cpu{cpu}" for cpu in os.sched_getaffinity(0)]
    capacities = {folder: int(*_words(folder / "cpu_capacity")) for folder in folders}  # 0 where it is not given
    fast = [folder for folder in folders if capacities[folder] >= _LEAST_CAPACITY * max(capacities.values())]
    # Two threads of one core share its vector units, so the second adds only contention.
    return len({tuple(_words(folder / "topology/thread_siblings_list")) or folder for folder in fast})


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """The back ends that are made inside it have this many threads."""
    before = chosen_threads.set(count)
    try:
        yield
    finally:
        chosen_threads.reset(before)


def usable_cores() -> int:
    if chosen := chosen_threads.get():
        return chosen
    if setting := os.environ.get("DRAFTWOOD_THREADS"):
        if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise DraftwoodError(f"DRAFTWOOD_THREADS must be a whole number from 1 to {MAX_THREADS}, not {setting!r}.")
        return int(setting)
    return allowed_cores()


def allowed_cores() -> int:
    cores = _physical_cores()
    for group in _control_groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():
            cores = min(cores, int(quota[0]) // int(quota[1]))  # one more would stall them all when the quota runs out
    return max(1, cores)


def free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    for group in _control_groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            # The page cache can be reclaimed, so it does not count as used.
            free = min(free, int(limit[0]) - int(usage.get("anon") or usage.get("total_rss") or 0))
    if hasattr(process := psutil.Process(), "rlimit"):  # `ulimit -v` and `-d` count memory that is only reserved, too
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, most - size)
    return free


def processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "") or platform.processor() or platform.machine()
