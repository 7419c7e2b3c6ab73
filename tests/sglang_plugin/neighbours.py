"""Other packages that share SGLang with twinhull, written to a folder for PYTHONPATH."""

from tests.support.hosts import write_files

_PLATFORM = """
from sglang_plugin.platforms.cpu import TwinhullCpuPlatform

class VendorPlatform(TwinhullCpuPlatform):
    def get_dispatch_key_name(self):
        return "vendor"
"""
_MEDDLER = """
def register():
    from sglang.srt.layers.attention.dsa import dsa_fp4_indexer

    dsa_fp4_indexer.dsa_indexer_cls = lambda new_argument=None: dsa_fp4_indexer.Indexer
"""
_MODEL = """
import sys

print("the user's model package was imported", file=sys.stderr)

class {name}:
    pass

EntryClass = {name}
"""


def on_path(folder):
    return write_files(folder, {})


def write_distribution(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def write_platform_plugin(folder):
    (folder / "vendor.py").write_text("def find(): return 'vendor_platform:VendorPlatform'")
    (folder / "vendor_platform.py").write_text(_PLATFORM)
    write_distribution(folder, "vendor", "1", "[sglang.srt.platforms]\nvendor = vendor:find\n")


def write_model_package(folder, architecture):
    (folder / "my_models").mkdir()
    (folder / "my_models" / "__init__.py").touch()
    (folder / "my_models" / "model.py").write_text(_MODEL.format(name=architecture))
    return {"SGLANG_EXTERNAL_MODEL_PACKAGE": "my_models"}


def write_plugin_that_moves_the_indexer(folder):
    (folder / "meddler.py").write_text(_MEDDLER)
    write_distribution(folder, "meddler", "1", "[sglang.srt.plugins]\nmeddler = meddler:register\n")
