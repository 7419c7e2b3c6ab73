"""The environment that every engine starts in: by default they contact outside hosts."""

import os

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}


def child_environment(**extra):
    """For a child process: on loopback, with cached bytecode, and without Triton's interpreter."""
    dropped = ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | LOOPBACK | extra
