"""Refuse at once what could never fit in memory."""

from collections.abc import Mapping
from pathlib import Path

import psutil

from bnnz._core import jax_settings

Needs = Mapping[str, float]  # bytes, each under the setting that decides them

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def limit() -> int:
    """The bytes that this process could ever have: the machine's, or any lower cap on it."""
    caps = [psutil.virtual_memory().total]
    if psutil.LINUX:
        caps += [psutil.Process().rlimit(psutil.RLIMIT_AS)[0], *_container_limits()]
    return min(cap for cap in caps if cap > 0)


def require_memory(needs: Needs, on_device: Needs | None = None) -> None:
    """Raise ValueError if these needs are too large. `on_device` are those of compiled code."""
    if device_limit := on_device and (jax_settings.device().memory_stats() or {}).get(
        "bytes_limit"
    ):
        _require(on_device, device_limit, "memory on the device")
        _require(needs, limit(), "memory")
    else:
        _require({**(on_device or {}), **needs}, limit(), "memory")


def _require(needs: Needs, most: int, kind: str) -> None:
    if (total := sum(needs.values())) > most:
        raise ValueError(
            f"This needs about {total / 1e9:,.0f} GB of {kind}, and there are {most / 1e9:,.1f}. "
            f"Lower {max(needs, key=needs.__getitem__)}."
        )


def _container_limits() -> list[int]:
    """Those of the process's control groups and their parents, under cgroup versions 2 and 1."""
    lines = _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines}
    files = (
        file
        for folder in groups.union(*(group.parents for group in groups))
        for file in (
            _GROUPS / folder / "memory.max",
            _GROUPS / "memory" / folder / "memory.limit_in_bytes",
        )
    )
    texts = (file.read_text().strip() for file in files if file.exists())
    return [int(text) for text in texts if text.isdigit()]
