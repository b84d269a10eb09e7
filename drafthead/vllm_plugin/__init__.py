"""The plugin with which vLLM serves our own heads. vLLM finds `register` by an entry point."""

import logging
from importlib.metadata import version

SUPPORTED = "0.36"  # vLLM calls its hook experimental, and changes it between releases
METHOD, ARCHITECTURE = "drafthead", "DraftheadModel"


def is_supported(release: str) -> bool:
    return release.split(".")[:2] == SUPPORTED.split(".")


def register() -> None:
    """Every process of vLLM calls this, with or without a head, so it only registers names."""
    if not is_supported(found := version("vllm")):  # an error would stop vLLM for any model
        logging.getLogger(__name__).warning(
            "drafthead's plugin supports vLLM %s.x, so vLLM %s lacks the speculative method %r.",
            SUPPORTED,
            found,
            METHOD,
        )
        return
    from vllm import ModelRegistry
    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    register_speculative_method(METHOD, f"{__name__}.config.DraftheadConfig")
    ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:{ARCHITECTURE}")
