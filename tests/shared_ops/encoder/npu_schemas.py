"""Prints the attention schemas of an unpacked torch_npu as JSON, on a host without CANN.

The unpad operators are declared by a library that links to CANN. Placeholders satisfy the linker;
nothing in them is needed to declare an operator.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from tests.support.npu_stand_in import PROMPT, UNPAD, UNPAD_V2

_ABSENT_LIBRARIES = ("libtorch_npu.so", "libatb.so", "libascendcl.so", "libtensorpipe.so")


def load_with_placeholders(library, folder):
    torch_cpu = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
    table = subprocess.check_output(["nm", "-D", "--undefined-only", library], text=True)
    wanted = re.findall(r" U (\w+)$", table, re.MULTILINE)
    source = "".join(f"long {x}() {{ return 0; }}\n" for x in wanted if not hasattr(torch_cpu, x))
    for name in _ABSENT_LIBRARIES:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(folder / name)
    torch.ops.load_library(library)


def read_schemas(package):
    with tempfile.TemporaryDirectory() as folder:
        load_with_placeholders(package / "lib" / "libop_plugin_atb.so", Path(folder))
    schemas = {x: str(getattr(torch.ops.atb, x).default._schema) for x in (UNPAD, UNPAD_V2)}
    functions = (package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    return schemas | {PROMPT: re.search(rf"func: ({PROMPT}\(.*)", functions)[1]}


if __name__ == "__main__":
    print(json.dumps(read_schemas(Path(sys.argv[1]))), flush=True)
    os._exit(0)  # the library's destructors would call into the placeholders
