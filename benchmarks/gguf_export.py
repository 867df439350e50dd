"""Gives llama.cpp a Llama checkpoint's weights in bfloat16. There is no tokenizer."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file


def write_gguf(folder: Path, target: Path) -> Path:
    config = json.loads((folder / "config.json").read_text())
    hidden = config["hidden_size"]
    head_dim = hidden // config["num_attention_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    for setter, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        setter(config[key])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(folder.glob("model*.safetensors")):
        for key, stored in load_file(file).items():
            name, tensor = names.get_name(key, try_suffixes=[".weight"]), stored
            if key.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbouring dimensions
                tensor = tensor.reshape(-1, 2, head_dim // 2, hidden).swapaxes(1, 2).reshape(tensor.shape)
            if tensor.ndim == 1:
                writer.add_tensor(name, tensor.astype(np.float32))
            else:
                writer.add_tensor(
                    name, tensor.astype("bfloat16").view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
                )
    for finish in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        finish()
    return target
