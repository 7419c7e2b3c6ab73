"""The layouts of cache pages, one in each file. A format is always named, never inferred."""

from shared_ops.formats.fp8_ds_mla import FP8_DS_MLA
from shared_ops.formats.fp8_ds_mla_pow2 import FP8_DS_MLA_POW2
from shared_ops.formats.fp8_dsv4 import FP8_DSV4
from shared_ops.formats.fp8_nope import FP8_NOPE
from shared_ops.formats.page import PageFormat
from shared_ops.formats.plain import PLAIN
from shared_ops.runtime.checks import check_choice

# The formats of the latent cache, by the name that `kv_format` takes.
FORMATS = {
    page_format.name: page_format
    for page_format in (PLAIN, FP8_DS_MLA, FP8_DS_MLA_POW2, FP8_NOPE, FP8_DSV4)
}


def format_named(kv_format: str) -> PageFormat:
    check_choice("kv_format", kv_format, FORMATS)
    return FORMATS[kv_format]
