"""Adapters that PEFT saved, through the engine, against PEFT."""

from contextlib import nullcontext

import numpy as np
import pytest

from tests.helpers import finals, greedy, run
from tests.models import folders, formats, tiny
from tpullm import Engine

pytestmark = pytest.mark.oracle

PROMPT = np.random.default_rng(0).integers(131, size=9).tolist()
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
SOME_LAYERS = {"r": 2, "use_rslora": True, "layers_to_transform": [1]}
PATTERNS = {"rank_pattern": {"k_proj": 1, "c_fc": 1}, "alpha_pattern": {r"1\..*_proj": 9}}


def with_adapters(folder, targets, saved):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def config(**fields):
        transposed = "c_attn" in targets
        return peft.LoraConfig(
            target_modules=targets, init_lora_weights=False, lora_alpha=3, fan_in_fan_out=transposed, **fields
        )

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model = peft.get_peft_model(base, config(r=4, **PATTERNS), "wide")
    model.add_adapter("narrow", config(**SOME_LAYERS))
    model.save_pretrained(saved)
    return model.eval()


@pytest.mark.filterwarnings("ignore:The following .*_pattern keys did not match")
@pytest.mark.parametrize(
    ("family", "targets", "devices", "stored_as"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc"], 2, None),
        ("llama4_text", PROJECTIONS, 1, None),
        ("llama", PROJECTIONS, 1, "fp8-channel"),
        pytest.param("deepseek_v3", LATENT, 2, None, marks=pytest.mark.thorough),
        pytest.param("llama", PROJECTIONS, 2, "gptq-4-desc-act", marks=pytest.mark.thorough),
    ],
)
def test_a_mixed_batch_equals_peft_and_compiles_nothing(tmp_path, family, targets, devices, stored_as):
    import torch

    folder = reference = tiny.save(tmp_path / "base", family)
    if stored_as:
        (config, tensors), (scheme, encode) = folders.read(folder), formats.ALL_FORMATS[stored_as]
        stored, meant = formats.encoded(tensors, encode)
        folder = folders.write(tmp_path / "stored", config | {"quantization_config": scheme}, stored)
        reference = folders.write(tmp_path / "meant", config, meant)
    model = with_adapters(reference, targets, tmp_path)
    options = {"max_loras": 2, "max_lora_rank": 4, "max_num_batched_tokens": 4, "max_num_seqs": 4}
    engine = Engine(folder, tensor_parallel_size=devices, num_blocks=16, skip_tokenizer_init=True, **options)
    engine.warmup()
    compiled = engine.stats().num_compilations
    for name in ("wide", "narrow"):
        engine.add_lora(name, tmp_path / name)
    sampling = greedy(8, logprobs=5, ignore_eos=True)
    names = {engine.add_request(PROMPT, sampling, lora=name): name for name in ("wide", None, "narrow")}
    steps = run(engine)
    assert engine.stats().num_compilations == compiled
    assert any(len(step.plan.rows) == 3 for step in steps)
    for request_id, name in names.items():
        (sample,) = finals(steps)[request_id].outputs
        model.set_adapter(name or "wide")
        with torch.no_grad(), nullcontext() if name else model.disable_adapter():
            logits = model(torch.tensor([PROMPT + sample.token_ids])).logits
        for row, entry in zip(logits[0, len(PROMPT) - 1 : -1].log_softmax(-1), sample.logprobs, strict=True):
            np.testing.assert_allclose(
                [score.logprob for score in entry.values()], row[list(entry)], atol=2e-4
            )
