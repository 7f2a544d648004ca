"""The method "tightbit" in vLLM's table. Only making one imports tightbit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

if TYPE_CHECKING:
    from tightbit.integrations._vllm.loader import Loader

METHOD = "tightbit"
_AMPERE = 80


class Config(QuantizationConfig):
    """vLLM sends it to its workers, each of which then opens the checkpoint for itself."""

    loader: Loader | None = None

    def __new__(cls) -> Config:
        from tightbit.integrations._vllm.hooks import check_hooks

        check_hooks(cls)
        config: Config = super().__new__(cls)
        return config

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loader"}

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return _AMPERE

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Config:
        """vLLM has edited these settings, so the readers take theirs from the files."""
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return METHOD if user_quant == METHOD else None

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from tightbit.integrations._vllm.loader import Loader

        if self.loader is None:
            self.loader = Loader(self)
        return self.loader.method_for(layer, prefix)
