import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tpullm
from tests.helpers import or_when_thorough
from tests.planted_bugs import BUGS, DEVICE_BUGS
from tests.testing.checkpoints import CONFIGS, PLAIN, write_checkpoint
from tpullm import ConfigError
from tpullm.testing import CacheGroup, DropOddBlocks, Scenario, check_engine
from tpullm.testing.scenario import _CACHING_CODE, SMALL_TOY
from tpullm.testing.setups import device_setups, open_scenario
from tpullm.testing.soak import soak

SITE_KINDS = ("embed", "resid_pre", "q", "k", "v", "z", "attn_out", "resid_mid", "mlp_hidden", "mlp_out")
SITE_KINDS += ("resid_post", "final_norm")
ON_DEVICE = ("lora", "new weights", "logits_transform", "entropy", "record_choices", "logprobs")


@pytest.mark.slow
@or_when_thorough("examples", 100, 400)
def test_the_machine_on_toys(examples):
    checked = check_engine(max_examples=examples)
    assert checked.keys() >= {"images", "lora", "dropped", "new weights", "entropy", "record_choices"}


@pytest.mark.slow
def test_the_machine_on_a_vision_model_with_a_head_on_four_devices(tmp_path):
    folder, (eagle3, _) = write_checkpoint(tmp_path, "qwen3_vl")
    options = {"tensor_parallel_size": 2, "data_parallel_size": 2, "max_loras": 2, "drafts": eagle3}
    checked = check_engine(folder, max_examples=6, **PLAIN | options)
    hooks = {f"{verb} {kind}" for verb in ("capture", "edit") for kind in SITE_KINDS}
    assert checked.keys() >= {*hooks, *ON_DEVICE, "dense", "images", "accepted drafts"}


@pytest.mark.slow
@pytest.mark.thorough
def test_the_machine_on_a_quantized_model_that_drops_blocks(tmp_path):
    folder, _ = write_checkpoint(tmp_path, "llama")
    options = {"quantization": "fp8", "max_loras": 1, "scheduling_policy": DropOddBlocks()}
    checked = check_engine(folder, max_examples=5, **PLAIN | options)
    assert checked.keys() >= {"dense", "dropped", "lora", "new weights"}


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("family", "examples", "options"),
    [
        ("llama", 2, {"quantization": "fp8", "logprobs_mode": "processed_logprobs"}),
        *(
            pytest.param(family, 25, options, marks=pytest.mark.thorough)
            for family, options in {
                "llama": {"quantization": "int4", "tensor_parallel_size": 2},
                "qwen3_vl": {"drafts": "model", "kv_cache_dtype": "fp8"},
                "gpt_oss": {"max_loras": 2, "num_scheduler_steps": 3},
                "qwen3_5_text": {"drafts": {"method": "mtp"}},
                "deepseek_v3": {"tensor_parallel_size": 2},
                "glm_moe_dsa": {"drafts": {"method": "mtp"}},
                "gemma4_text": {"scheduling_policy": DropOddBlocks()},
            }.items()
        ),
    ],
)
def test_the_machine_on_the_cuda_kernels(tmp_path, family, examples, options):
    folder, _ = write_checkpoint(tmp_path, family)
    checked = check_engine(folder, max_examples=examples, **PLAIN | options | {"kernels": "cuda"})
    assert checked.keys() >= {"logprobs", "new weights"}


@pytest.mark.slow
@pytest.mark.thorough
def test_the_dense_pass_judges_a_token_that_would_attend_almost_only_to_dropped_blocks(tmp_path):
    folder, _ = write_checkpoint(tmp_path, "gemma4_text")
    s = Scenario(folder, scheduling_policy=DropOddBlocks(), block_size=4, num_blocks=10, quantization="fp8")
    s.update_weights(1)
    s.add([1, 2, 1, 2, 1, 2, 1, 2, 1, 6], hidden_states=[1])
    s.drain()
    assert s.checked["dense"] == 1


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("family", CONFIGS)
def test_the_machine_with_every_option_drawn(tmp_path, family):
    folder, heads = write_checkpoint(tmp_path, family)
    checked = check_engine(folder, max_examples=125, draft_heads=heads)
    options = {"tensor_parallel_size=2", "data_parallel_size=2", "kernels='xla'", "quantization='int4'"}
    assert checked.keys() >= {*options, *ON_DEVICE, *(f"drafts={head!r}" for head in heads), "dense"}


@pytest.mark.slow
def test_setups_take_every_value_and_leave_out_what_is_refused(tmp_path):
    folder, heads = write_checkpoint(tmp_path, "llama")
    setups = list(device_setups(folder, 5, random.Random(0), heads, {"block_size": 5, "max_loras": 0}))

    def values(name):
        return [setup.get(name) for setup in setups]

    assert values("block_size") == [5] * 5 and all(drafts in values("drafts") for drafts in [*heads, "model"])
    assert {1, 2} == set(values("tensor_parallel_size")) == set(values("data_parallel_size"))
    assert {None, "int4", "fp8"} <= set(values("quantization"))
    assert not any(setup.get("drafts") and setup.get("num_scheduler_steps", 1) > 1 for setup in setups)


def test_a_script_opens_the_same_toy():
    toy, made = replace(SMALL_TOY, groups=(CacheGroup(), CacheGroup(window=3, pool=1))), {}
    exec(Scenario(toy).script(), made)
    assert made["s"].engine.core.model.limits.groups == toy.groups


def test_a_refusal_of_a_fixed_option_is_not_hidden():
    with pytest.raises(ConfigError, match="num_scheduler_steps=2 cannot be used with speculative_config"):
        open_scenario(SMALL_TOY, {"max_loras": 1}, {"num_scheduler_steps": 2, "drafts": "good"})


def test_new_weights_change_what_a_real_model_says(tiny_llama):
    s, logprobs = Scenario(tiny_llama, block_size=4, num_blocks=10, max_num_batched_tokens=8), []
    for weights in (0, 1, 2, 0):
        s.update_weights(weights)
        logprobs.append(s.engine.loglikelihood([[3, 4]], [[5, 6]])[0].total)
    assert logprobs[0] == logprobs[3] and min(np.diff(sorted(logprobs[:3]))) > 0.01


@pytest.mark.slow
@or_when_thorough("steps", 1000, 5000)
def test_a_short_soak(steps):
    report = soak(steps, recurrent=True)
    assert report.steps >= steps and report.operations["fail"] > steps / 50
    assert min(report.evidence[name] for name in ("load: block", "load: state", "dropped: compressed")) > 5


def test_a_soak_fails_if_a_feature_was_never_used():
    with pytest.raises(AssertionError, match=r"never happened .*'load: block': 0"):
        soak(1)


def test_the_code_that_interrupts_skip_still_has_its_place():
    package = Path(tpullm.__file__).parent
    assert [start for start in _CACHING_CODE if not any(package.glob(f"{start}*"))] == []


def test_every_planted_bug_still_has_its_place():
    package = Path(tpullm.__file__).parent
    bugs = (BUGS | DEVICE_BUGS).items()
    assert [name for name, (file, text, *_) in bugs if text not in (package / file).read_text()] == []
