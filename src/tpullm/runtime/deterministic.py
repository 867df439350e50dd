"""Results that are bit-identical under any schedule.

Every token goes through the same programs at the same shapes: a step is cut into passes of one size, a
layer is a program, and a token's attention depends on nothing but its own position.
"""

from dataclasses import replace

import jax

from tpullm.checkpoints.config import ModelConfig
from tpullm.config import EngineConfig
from tpullm.errors import ConfigError
from tpullm.runtime.platform import Platform

VERIFIED_FAMILIES = ("gemma3_text", "gpt2", "llama", "mistral", "qwen2", "qwen3")
_PASS = 32


def one_shape(platform: Platform) -> Platform:
    sizes = (_PASS,)
    return replace(
        platform,
        token_sizes=sizes,
        probed_sizes=sizes,
        draw_sizes=sizes,
        longest_pass=_PASS,
        layers_per_program=lambda num_tokens: 1,
    )


def refuse_unverified(config: EngineConfig, model_config: ModelConfig, device: jax.Device) -> None:
    family = model_config.values.get("model_type")
    unverified = {
        f"a {device.platform.upper()}": device.platform != "cpu",
        f"the family {family!r}, only with {', '.join(VERIFIED_FAMILIES)}": family not in VERIFIED_FAMILIES,
        "a quantized checkpoint": "quantization_config" in model_config,
        f"attention_backend={config.attention_backend!r}": config.attention_backend not in ("auto", "xla"),
        **{
            f"{name}={getattr(config, name)!r}": getattr(config, name) != getattr(EngineConfig, name)
            for name in ("tensor_parallel_size", "quantization", "kv_cache_dtype", "max_loras")
        },
    }
    for what, applies in unverified.items():
        if applies:
            raise ConfigError(f"deterministic=True has not been verified with {what}, so it is refused")
