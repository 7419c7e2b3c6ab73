"""The values of VLLM_KV_CACHE_LAYOUT that each family takes. vLLM checks only after loading."""

from shared_ops.models.families import DEEPSEEK_V4, GLM_53_FLASH, Family

# Every family has pages of several shapes, so each page must lie in one piece.
_WHOLE_PAGES = ("BLHNC", "BLNHC", "LBHNC", "LBNHC", "HND", "NHD")
_NARROWER = {
    DEEPSEEK_V4.name: ("BLHNC", "BLNHC"),  # pages of different sizes share a block
    GLM_53_FLASH.name: ("BLHNC",),  # vLLM's rule for the open pools
}


def served(family: Family) -> tuple[str, ...]:
    return _NARROWER.get(family.name, _WHOLE_PAGES)


def unsupported(family: Family) -> list[str]:
    from vllm import envs

    if (layout := envs.VLLM_KV_CACHE_LAYOUT) in (None, *served(family)):
        return []
    return [f"VLLM_KV_CACHE_LAYOUT={layout} (unset it, or use {served(family)[0]})"]
