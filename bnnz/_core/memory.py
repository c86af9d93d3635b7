"""Refuse at once what could never fit in memory."""

from collections.abc import Mapping

import psutil


def limit() -> int:
    """The bytes that this process could ever have: the machine's, or any cap on its addresses."""
    process = psutil.Process()
    cap = process.rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else -1
    return min(psutil.virtual_memory().total, cap if cap > 0 else 2**63)


def require_memory(needs: Mapping[str, float]) -> None:
    """Raise ValueError if these bytes, each under the setting that decides them, are too many."""
    if (total := sum(needs.values())) > (most := limit()):
        raise ValueError(
            f"This needs about {total / 1e9:,.0f} GB of memory, and there are {most / 1e9:,.1f}. "
            f"Lower {max(needs, key=needs.__getitem__)}."
        )
