"""vLLM's entry point. Each of its processes runs it, so it lies outside tightbit and loads none."""

import logging


def register() -> None:
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from tightbit_vllm._config import METHOD, Config
    except ImportError as error:
        # An error here would stop vLLM for those who never asked for tightbit.
        logging.getLogger(__name__).warning(
            "tightbit: this vLLM cannot take --quantization tightbit, as its hooks differ: %s",
            error,
        )
    else:
        register_quantization_config(METHOD)(Config)
