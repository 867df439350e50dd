"""Latent attention and grouped routing, with everything that they have to work with."""

import numpy as np
import pytest

from tests.helpers import greedy
from tests.models import folders, formats, tiny
from tpullm import CheckpointError, ConfigError, Engine
from tpullm.kernels.xla.attention import XlaAttention
from tpullm.testing.parity import check_parity

pytestmark = pytest.mark.oracle
thorough = pytest.mark.thorough
# Whole groups of inputs. No block of fp8 ends where a head, a key or the latent does.
WIDE = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 32, "q_lora_rank": 32}
WIDE |= {"kv_lora_rank": 64, "qk_nope_head_dim": 12, "v_head_dim": 32}
PROMPTS = [[*np.random.default_rng(0).integers(131, size=17).tolist(), i, 3, 4, i, 3] for i in range(3)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("deepseek"), "deepseek_v3")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), "deepseek_v3", WIDE)


def open_engine(folder, **options):
    return Engine(folder, **{"skip_tokenizer_init": True, "block_size": 4, "num_blocks": 64, **options})


def logprobs(engine):
    outputs = engine.generate(PROMPTS, greedy(1, prompt_logprobs=0))
    return np.array(
        [[next(iter(entry.values())).logprob for entry in o.prompt_logprobs[1:]] for o in outputs]
    )


@thorough
def test_other_options(tmp_path):
    keys = {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False}
    keys |= {"n_group": 1, "topk_group": 1, "rms_norm_eps": 0.1, "rope_parameters": {"rope_type": "default"}}
    check_parity(tiny.save(tmp_path, "deepseek_v3", keys), tensor_parallel_size=2)


@pytest.mark.parametrize(
    "name",
    [
        "fp8-block",
        *(pytest.param(n, marks=thorough) for n in ("fp8-channel", "awq", "gptq-4-desc-act", "w8a16")),
    ],
)
def test_quantized_as_published_with_a_layer_for_further_tokens(wide, tmp_path, name):
    (config, tensors), (scheme, encode) = folders.read(wide), formats.ALL_FORMATS[name]
    stored, meant = formats.encoded(tensors, encode)
    stored["model.layers.2.eh_proj.weight"] = np.zeros((96, 192), np.float32)
    old = {key: value for key, value in config.items() if key not in ("rope_parameters", "rope_interleave")}
    old |= {"model_type": "kimi_k2", "rope_theta": 300.0, "num_nextn_predict_layers": 1}
    old["rope_scaling"] = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
    old["rope_scaling"] |= {"mscale": 0.7, "mscale_all_dim": 1.3}
    folder = folders.write(tmp_path / "stored", old | {"quantization_config": scheme}, stored)
    check_parity(folder, reference=folders.write(tmp_path / "meant", config, meant))
    assert open_engine(folder).params["layers"]["0"]["mixer"]["attention"]["kv"]["weight"].itemsize == 1


@thorough
def test_hits_preemption_and_drafts_change_nothing(saved):
    params = greedy(20, ignore_eos=True)
    solo = open_engine(saved, enable_prefix_caching=False, max_num_seqs=1).generate(PROMPTS, params)
    drafts = {"model": saved, "num_speculative_tokens": 2}
    engine = open_engine(
        saved, num_blocks=15, max_num_batched_tokens=8, speculative_config=drafts, check_invariants=True
    )
    outputs = engine.generate(PROMPTS, params)
    assert [o.outputs[0].token_ids for o in outputs] == [o.outputs[0].token_ids for o in solo]
    assert engine.stats().num_preemptions and outputs[1].num_cached_tokens


@thorough
@pytest.mark.parametrize(
    ("options", "gap"),
    [
        ({"dtype": "bfloat16"}, 0.05),
        ({"dtype": "bfloat16", "kernels": "xla"}, 0.05),
        ({"dtype": "float16", "kernels": "xla"}, 0.01),
        ({"kv_cache_dtype": "fp8"}, 0.1),
        ({"quantization": "int8"}, 0.05),
        ({"quantization": "fp8"}, 0.2),
        ({"quantization": "int4"}, 0.7),
    ],
    ids=str,
)
def test_narrow_numbers_stay_close(saved, options, gap):
    """Unrelated logprobs of this model are over 1 apart. A median, since rounding may change an expert."""
    found = np.median(abs(logprobs(open_engine(saved, **options)) - logprobs(open_engine(saved))))
    assert 0 < found < gap


def test_what_cannot_work_is_refused(saved):
    class Earlier(XlaAttention):
        extensions = frozenset()

    for options, error, message in (
        ({"attention_backend": Earlier()}, ConfigError, "Earlier does not list 'latent'"),
        ({"deterministic": True}, ConfigError, "'dot_general'"),
        ({"hf_overrides": {"scoring_func": "softmax"}}, CheckpointError, "scoring_func"),
        ({"hf_overrides": {"n_group": 5}}, CheckpointError, "n_group=5"),
    ):
        with pytest.raises(error, match=message):
            open_engine(saved, **options)
