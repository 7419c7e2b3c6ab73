"""Fewer compilations, for the processes that share a host."""

import fcntl
from pathlib import Path

from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager


class LockedCache(FileCacheManager):
    """For TRITON_CACHE_MANAGER: of the processes that miss a kernel together, only one compiles it.

    Triton makes one for each compilation. If that fails, the lock goes with the object.
    """

    def get_group(self, filename):
        self._lock = Path(self.cache_dir, "compiling").open("w")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        if group := super().get_group(filename):
            self._lock.close()
        return group

    def put_group(self, filename, group):
        with self._lock:
            return super().put_group(filename, group)


def tuning_little(function, *args, **kwargs):
    """Calls it with two configurations of each autotuned kernel. Linear attention has about 90."""
    prune = Autotuner.prune_configs

    def first_and_middle(tuner, arguments):
        configs = prune(tuner, arguments)
        return configs if len(configs) <= 2 else [configs[0], configs[len(configs) // 2]]

    Autotuner.prune_configs = first_and_middle
    return function(*args, **kwargs)
