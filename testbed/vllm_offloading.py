"""vLLM's `OffloadingConnector` without a GPU: only the copies themselves are stood in for."""

import ctypes
from itertools import islice, product

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

TRANSFER_CONFIG = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "cpu_bytes_to_use": 2**26,
        "spec_name": "HostOnlySpec",
        "spec_module_path": __name__,
    },
}


class HostOnlySpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return _Copier()


class _Copier(OffloadingWorker):
    def __init__(self):
        self._pages, self._finished = {}, []

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for key, address, size in _pages(device_ptrs, dst_spec):
            self._pages[key] = ctypes.string_at(address, size)
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for key, address, size in _pages(device_ptrs, src_spec):
            ctypes.memmove(address, self._pages[key], size)
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """Every copy is done as it is submitted."""


def _pages(pointers, chunks):
    keys, ids = [], iter(chunks.chunk_ids.tolist())
    groups = zip(pointers.group_data_ref_counts, pointers.group_block_counts, strict=True)
    for caches, blocks in groups:
        keys += product(range(caches), islice(ids, blocks))
    return zip(keys, pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True)
