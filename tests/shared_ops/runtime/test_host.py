"""Telling a host without a device from one whose device has failed."""

import pytest

from shared_ops.runtime import host
from tests.support import hosts


@pytest.mark.parametrize(
    ("device", "visible", "is_reported"),
    [
        ({}, None, True),
        ({"kind": "0x030000"}, "0,1", True),
        ({}, "", False),
        ({}, "-1", False),
        ({"vendor": "0x8086"}, None, False),
        ({"kind": "0x020000"}, None, False),  # NVIDIA makes network cards too
    ],
)
def test_only_an_nvidia_gpu_that_is_not_hidden_counts(
    tmp_path, monkeypatch, device, visible, is_reported
):
    hosts.write_files(tmp_path, hosts.pci_device(**device))
    monkeypatch.setattr(host, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (host.unused_gpu("vLLM") is not None) is is_reported


def test_a_broken_plugin_is_named_unless_it_is_left_out(tmp_path, monkeypatch):
    hosts.write_files(tmp_path, hosts.broken_platform_plugin("platforms"))
    monkeypatch.syspath_prepend(tmp_path)
    _, (broken,) = host.ask_other_platforms("platforms", None, "PLUGINS")
    assert broken.problem == "the platform plugin 'npu' failed: ImportError: libhccl.so is missing"
    assert host.ask_other_platforms("platforms", ["twinhull"], "PLUGINS") == (None, [])
