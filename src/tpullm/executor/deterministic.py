"""Results that are bit-identical under any schedule.

The native kernels give that as they are. With XLA's, every token has to go through the same programs at the
same shapes: a step is cut into passes of one size, a layer is a program, and a token's attention depends on
nothing but its own position.
"""

from jax.sharding import AbstractDevice

from tpullm.config import EngineConfig
from tpullm.errors import ConfigError
from tpullm.weights.config import ModelConfig

XLA_FAMILIES = ("gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3")
NATIVE_FAMILIES = (
    *XLA_FAMILIES,
    "gpt_oss",
    "llama4_text",
    "qwen3_moe",
    "gemma4_text",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)


def refuse_unverified(
    config: EngineConfig, model_config: ModelConfig, device: AbstractDevice, all_native: bool
) -> None:
    """`all_native` says that the matmuls and attention are both the native kernels'."""
    family, families = model_config.values.get("model_type"), NATIVE_FAMILIES if all_native else XLA_FAMILIES
    options = [
        "tensor_parallel_size",
        *(() if all_native else ("quantization", "kv_cache_dtype", "max_loras")),
    ]
    unverified = {
        f"a {device.platform.upper()}": device.platform != "cpu",
        f"the family {family!r}, only with {', '.join(families)}": family not in families,
        "a quantized checkpoint": "quantization_config" in model_config and not all_native,
        f"attention_backend={config.attention_backend!r}": (
            config.attention_backend not in ("auto", "xla") and not all_native
        ),
        **{
            f"{name}={getattr(config, name)!r}": getattr(config, name) != getattr(EngineConfig, name)
            for name in options
        },
    }
    for what, applies in unverified.items():
        if applies:
            where = "" if all_native else " on these kernels"
            raise ConfigError(
                f"deterministic=True has not been verified with {what}{where}, so it is refused"
            )
