"""For TRITON_CACHE_MANAGER: of the processes that miss a kernel together, only one compiles it."""

import fcntl
from pathlib import Path

from triton.runtime.cache import FileCacheManager


class LockedCache(FileCacheManager):
    """Triton makes one for each compilation. If that fails, the lock goes with the object."""

    def get_group(self, filename):
        self._lock = Path(self.cache_dir, "compiling").open("w")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        if group := super().get_group(filename):
            self._lock.close()
        return group

    def put_group(self, filename, group):
        with self._lock:
            return super().put_group(filename, group)
