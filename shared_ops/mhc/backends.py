"""The mHC operators' backends."""

from shared_ops.runtime.dispatch import Operator, reference_backend

MHC_PRE = Operator("mhc_pre", reference_backend("shared_ops.mhc.reference:mix"))
MHC_HEAD = Operator("mhc_head", reference_backend("shared_ops.mhc.reference:mix"))
MHC_POST = Operator("mhc_post", reference_backend("shared_ops.mhc.reference:mhc_post"))
