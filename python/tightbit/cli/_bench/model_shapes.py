"""The shapes of linear layers in published models, from their configurations."""

from typing import NamedTuple


class LayerShape(NamedTuple):
    model: str
    layer: str
    """With "TP 8", one of 8 tensor-parallel shards."""
    n: int
    k: int
    held_out: bool
    """No kernel's cost model may be fitted to it."""


SHAPES = (
    # Attention.
    LayerShape("Qwen2.5-0.5B", "qkv", 1152, 896, False),
    LayerShape("Phi-3-mini", "qkv", 9216, 3072, False),
    LayerShape("Qwen2.5-7B", "qkv", 4608, 3584, True),
    LayerShape("gpt-oss-20b", "qkv", 5120, 2880, False),
    LayerShape("Llama-3.1-8B", "qkv", 6144, 4096, False),
    LayerShape("Llama-3.3-70B", "qkv", 10240, 8192, True),
    LayerShape("Qwen2.5-1.5B", "k", 256, 1536, False),
    LayerShape("Llama-3.1-8B", "k", 1024, 4096, False),
    LayerShape("Llama-3.2-1B", "k", 512, 2048, True),
    LayerShape("Qwen3-4B", "q", 4096, 2560, False),
    LayerShape("gpt-oss-20b", "o", 2880, 4096, False),
    LayerShape("Gemma-2-2B", "o", 2304, 2048, True),
    LayerShape("Qwen3-32B", "o", 5120, 8192, False),
    # MLPs.
    LayerShape("Qwen3-0.6B", "gate", 3072, 1024, False),
    LayerShape("Qwen2.5-0.5B", "gate_up", 9728, 896, True),
    LayerShape("Llama-3.2-1B", "gate_up", 16384, 2048, False),
    LayerShape("Llama-2-7B", "gate", 11008, 4096, False),
    LayerShape("Gemma-3-27B", "gate", 21504, 5376, True),
    LayerShape("Qwen2.5-7B", "gate_up", 37888, 3584, False),
    LayerShape("Qwen2.5-0.5B", "down", 896, 4864, False),
    LayerShape("Qwen2.5-1.5B", "down", 1536, 8960, True),
    LayerShape("Qwen3-4B", "down", 2560, 9728, False),
    LayerShape("Qwen2.5-7B", "down", 3584, 18944, False),
    LayerShape("Qwen2.5-14B", "down", 5120, 13824, True),
    LayerShape("Llama-3.3-70B", "down", 8192, 28672, False),
    # Tensor-parallel shards.
    LayerShape("Llama-3.3-70B", "qkv, TP 8", 1280, 8192, False),
    LayerShape("Llama-3.3-70B", "o, TP 8", 8192, 1024, True),
    LayerShape("Llama-3.3-70B", "gate_up, TP 8", 7168, 8192, False),
    LayerShape("Llama-3.1-8B", "o, TP 2", 4096, 2048, False),
    LayerShape("Qwen3-32B", "gate_up, TP 4", 12800, 5120, True),
    LayerShape("Qwen2.5-32B", "down, TP 4", 5120, 6912, False),
    # Latent attention.
    LayerShape("DeepSeek-V3", "kv_a", 576, 7168, False),
    LayerShape("DeepSeek-V3", "q_a", 1536, 7168, True),
    LayerShape("DeepSeek-V3", "q_b", 24576, 1536, False),
    LayerShape("DeepSeek-V2-Lite", "kv_b", 4096, 512, False),
    # Output heads.
    LayerShape("Phi-3-mini", "head", 32064, 3072, True),
    LayerShape("Qwen3-1.7B", "head", 151936, 2048, False),
    LayerShape("Llama-2-7B", "head", 32000, 4096, False),
    # Diffusion transformers.
    LayerShape("FLUX.1", "MLP in", 12288, 3072, True),
    LayerShape("FLUX.1", "single block out", 3072, 15360, False),
    LayerShape("Stable Diffusion 3.5 Large", "MLP in", 9728, 2432, False),
    LayerShape("Wan2.1-1.3B", "q", 1536, 1536, True),
    LayerShape("Wan2.1-14B", "MLP in", 13824, 5120, False),
    # Vision encoders.
    LayerShape("SigLIP-So400m", "MLP in", 4304, 1152, False),
    LayerShape("Qwen2-VL", "vision MLP out", 1280, 5120, True),
    LayerShape("Qwen2-VL", "vision qkv", 3840, 1280, False),
    LayerShape("InternViT-6B", "MLP out", 3200, 12800, False),
    LayerShape("CLIP ViT-L/14", "MLP in", 4096, 1024, True),
)
