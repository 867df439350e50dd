"""Adapters on the device, against checkpoints that have them merged in."""

import itertools
import json
import sys
import weakref
from functools import partial

import jax
import numpy as np
import pytest

from tests.helpers import finals, greedy, run
from tests.layers.devices import mesh_of
from tests.models import tiny
from tests.tiny_models import dense_logprobs
from tests.training.adapters import merged, random_lora, write_peft
from tpullm import CheckpointError, ConfigError, Engine, RequestError
from tpullm.executor import adapters
from tpullm.executor.programs import Compiler
from tpullm.kernels.backend import XLA
from tpullm.layers.lora_targets import Targets
from tpullm.models.registry import build_model
from tpullm.weights.config import ModelConfig
from tpullm.weights.tensors import StoredTensors
from tpullm.weights.weight_map import load_recorded

PROMPT = [7, 300, 41, 5, 88]
Q = "model.layers.0.self_attn.q_proj"
PAIR = {"A": np.ones((2, 40), "f4"), "B": np.ones((64, 2), "f4")}
HEAD = {"A": np.ones((2, 40), "f4"), "B": np.ones((389, 2), "f4")}


@pytest.fixture(scope="module")
def new_slots(tiny_llama):
    config, mesh = ModelConfig.read(tiny_llama), mesh_of(1)
    model, weight_map = load_recorded(
        lambda tensors: build_model(config, tensors, mesh, np.dtype("f4"), None, False),
        StoredTensors(tiny_llama),
    )

    def new():
        slots = adapters.AdapterSlots(model, Compiler(mesh, XLA), 2, 4)
        slots.read = partial(slots.read, model=model, targets=Targets(model, weight_map))
        return slots

    return new


@pytest.fixture(scope="module")
def slots(new_slots):
    return new_slots()


def filled(slots, value):
    return slots.read({Q: PAIR | {"A": value * PAIR["A"]}})


def contents(slots):
    return np.asarray(slots.deltas()[0]["mixer.attention.qkv"].down)[:, 0, 0].tolist()


def test_three_adapters_and_none_share_two_slots(tiny_llama, tmp_path):
    options = {"max_loras": 2, "max_lora_rank": 4, "max_num_batched_tokens": 4, "max_num_seqs": 4}
    engine = Engine(tiny_llama, tensor_parallel_size=4, num_blocks=8, skip_tokenizer_init=True, **options)
    loras = {
        "all": random_lora(tiny_llama, 4, 0),
        "some": random_lora(tiny_llama, 1, 1, ("v_proj", "1.mlp.up_proj")),
        "peft": random_lora(tiny_llama, 2, 2),
    }
    halved = {name: pair | {"B": pair["B"] / 2} for name, pair in loras["peft"].items()}
    for name, source in (loras | {"peft": write_peft(tmp_path / "saved", halved, lora_alpha=4)}).items():
        engine.add_lora(name, source)
    names = {engine.add_request(PROMPT, greedy(logprobs=0), lora=name): name for name in [None, *loras]}
    outputs = finals(run(engine))
    for request_id, name in names.items():
        (sample,) = outputs[request_id].outputs
        folder = merged(tiny_llama, loras.get(name, {}), tmp_path / str(name))
        rows = dense_logprobs(folder, PROMPT + sample.token_ids)[len(PROMPT) - 1 : -1]
        assert sample.token_ids == rows.argmax(axis=1).tolist()
        assert sample.cumulative_logprob == pytest.approx(rows.max(axis=1).sum(), abs=1e-3)


def test_an_adapter_that_overflows_spoils_only_its_own_request(tiny_llama):
    engine = Engine(tiny_llama, max_loras=2, num_blocks=8, skip_tokenizer_init=True)
    engine.add_lora("huge", {Q: {key: 3e38 * matrix for key, matrix in PAIR.items()}})
    engine.add_lora("zero", engine.model.init_lora(1))
    ids = [engine.add_request(PROMPT, greedy(1), lora=name) for name in ("huge", "zero", None)]
    outputs = finals(run(engine))
    huge, zero, plain = (outputs[request_id].outputs[0] for request_id in ids)
    assert huge.finish_reason == "error"
    assert zero.token_ids == plain.token_ids == [dense_logprobs(tiny_llama, PROMPT)[-1].argmax()]


def test_a_removed_adapter_serves_its_live_request_and_no_new_one(tiny_llama, tmp_path):
    engine = Engine(tiny_llama, max_loras=1, num_blocks=8, skip_tokenizer_init=True)
    lora = random_lora(tiny_llama, 4, 0)
    engine.add_lora("mine", lora)
    request_id = engine.add_request(PROMPT, greedy(1, logprobs=0), lora="mine")
    engine.remove_lora("mine")
    with pytest.raises(RequestError, match="add_lora"):
        engine.add_request(PROMPT, lora="mine")
    with pytest.raises(RequestError, match="add_lora"):
        engine.remove_lora("mine")
    (sample,) = finals(run(engine))[request_id].outputs
    wanted = dense_logprobs(merged(tiny_llama, lora, tmp_path / "merged"), PROMPT)[-1]
    assert sample.cumulative_logprob == pytest.approx(wanted.max(), abs=1e-3)


def test_the_least_recently_used_goes(new_slots):
    slots = new_slots()
    one, two, three = (filled(slots, value) for value in (1, 2, 3))
    assert slots.load([one, two, one]) == [0, 1, 0]
    before = slots.deltas()
    assert slots.load([filled(slots, 1)]) == [0] and slots.deltas() is before
    assert slots.load([three]) == [1] and contents(slots) == [1, 3]
    assert slots.load([two, one]) == [1, 0] and contents(slots) == [1, 2]


def test_slots_for_the_ends_exist_only_while_an_adapter_has_them(new_slots):
    def heads():
        return np.asarray(slots.deltas(slots.lora_groups_in([0, 1]))[-1]["lm_head"].down)[:, 0, 0].tolist()

    slots = new_slots()
    one, two = (slots.read({"lm_head": HEAD | {"A": value * HEAD["A"]}}) for value in (1, 2))
    assert slots.load([one, two]) == [0, 1] and heads() == [1, 2]
    assert slots.load([filled(slots, 3), two]) == [0, 1] and heads() == [0, 2]
    assert slots.lora_groups_in([0]) == adapters.DEFAULT_LORA_GROUPS and slots.deltas()[-1] == {}
    stack = weakref.ref(slots.deltas(slots.lora_groups_in([1]))[-1]["lm_head"].up)
    slots.load([filled(slots, 3), filled(slots, 4)])
    assert stack() is None


@pytest.mark.slow
def test_experts_and_ends_are_served_as_trained_and_leave_other_steps_alone(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3_moe", **tiny.FAMILIES["qwen3_moe"]})
    )
    options = {"max_loras": 2, "max_lora_rank": 2, "max_num_batched_tokens": 4, "max_num_seqs": 4}
    engine = Engine(tmp_path, load_format="dummy", dtype="float32", skip_tokenizer_init=True, **options)
    assert list(engine.model.init_lora(1, targets="down_proj")) == ["layers.1.mlp.down_proj"]
    ends = ["embed_tokens", "lm_head", "gate", "gate_up_proj", "experts.down_proj"]
    loras, rng = {"usual": engine.model.init_lora(2)}, np.random.default_rng(0)
    loras |= {name: engine.model.init_lora(2, targets=ends) for name in ("one", "two")}
    loras = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("f4"), loras)
    for name, lora in loras.items():
        engine.add_lora(name, lora)
    prompt, sampling = [7, 100, 41], greedy(3, logprobs=0, ignore_eos=True)

    def generated(*names):
        return [output.outputs[0] for output in engine.generate([prompt] * len(names), sampling, lora=names)]

    usual = generated("usual", None)
    one, *beside = generated("one", "usual", None)
    assert [sample.token_ids for sample in beside] == [sample.token_ids for sample in usual]
    compiled = engine.stats().num_compilations
    two, *_ = generated("two", "usual", None)
    assert generated("usual", None) == usual and engine.stats().num_compilations == compiled
    assert engine.core.model.executor.arguments.lora_groups == adapters.DEFAULT_LORA_GROUPS
    for name, sample in {"one": one, "two": two}.items():
        ids = np.array([prompt + sample.token_ids])
        logprobs = engine.model.logprobs(engine.params, ids, ids >= 0, lora=loras[name])
        assert sample.cumulative_logprob == pytest.approx(np.asarray(logprobs)[0, 2:].sum(), abs=1e-3)


def test_an_interrupt_at_any_line_leaves_the_slots_right(slots):
    def trace(frame, event, _):
        if frame.f_code.co_filename != adapters.__file__ or frame.f_code.co_name not in ("load", "_written"):
            return None
        if next(lines) == stop:
            raise KeyboardInterrupt
        return trace

    old, new = [filled(slots, value) for value in (1, 2)], [filled(slots, value) for value in (3, 4)]
    for stop in itertools.count():  # noqa: B007
        places = slots.load(old)
        assert [contents(slots)[place] for place in places] == [1, 2]
        lines, previous = itertools.count(), sys.gettrace()
        sys.settrace(trace)
        try:
            slots.load(new)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
    assert stop > 15


def test_the_key_follows_content_and_scale_but_not_spelling(slots, tmp_path):
    key = slots.read({Q: PAIR}).key
    for prefix in ("", "model.language_model.", "language_model.model.", "model.text_model."):
        assert slots.read({f"{prefix}layers.0.self_attn.q_proj": PAIR}).key == key
    narrow = {Q: {name: matrix.astype(jax.numpy.bfloat16) for name, matrix in PAIR.items()}}
    assert slots.read(write_peft(tmp_path, narrow)).key == key
    tower = {"model.vision_tower.encoder.layers.0.self_attn.q_proj": PAIR}  # which a text model never runs
    assert slots.read(write_peft(tmp_path, {Q: PAIR} | tower)).key == key
    assert slots.read(write_peft(tmp_path, {Q: PAIR}, lora_alpha=3)).key != key
    assert slots.read({Q.replace("0", "1"): PAIR}).key != key


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (None, "an adapter must be a dict"),
        ({"model.norm": PAIR}, "targets 'model.norm', but only these .* self_attn.v_proj"),
        ({"model.vision_model.encoder.layers.0.self_attn.q_proj": PAIR}, "targets 'model.vision_model"),
        ({Q.replace("0", "2"): PAIR}, "the 2 layers"),
        ({Q: PAIR, Q.removeprefix("model."): PAIR}, "twice"),
        ({Q: {"A": PAIR["A"]}}, "'A' and 'B'"),
        ({Q: PAIR | {"A": PAIR["A"].astype(int)}}, "array of floats"),
        ({Q: PAIR | {"B": PAIR["B"].T}}, r"B of shape \(2, 64\).*\(64, rank\)"),
        ({Q: PAIR | {"B": PAIR["B"] * np.inf}}, "q_proj' holds NaN or infinity"),
        ({Q: {"A": np.ones((5, 40)), "B": np.ones((64, 5))}}, "rank 5 .* max_lora_rank=4"),
    ],
)
def test_bad_pytrees_are_refused(slots, lora, message):
    with pytest.raises(ConfigError, match=message):
        slots.read(lora)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({key: True}, key) for key in ("use_dora", "lora_bias", "an_option_of_the_future")),
        *(
            ({key: ["x"]}, key)
            for key in ("modules_to_save", "trainable_token_indices", "alora_invocation_tokens")
        ),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"r": 3}, "says rank 3"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"alpha_pattern": {"[": 1}}, "not a valid pattern"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "repeats too much"),
        ({"extra_tensors": {"base_model.model.lm_head.weight": PAIR["A"]}}, "lm_head.weight"),
        ({"extra_tensors": {f"{Q}.base_layer.weight": PAIR["A"]}}, "whole of .*q_proj.weight"),
        ({"extra_tensors": {f"{Q}.lora_magnitude_vector": PAIR["A"]}}, "lora_magnitude_vector"),
        ({"extra_tensors": {"model.layers.1.self_attn.q_proj.lora_A.weight": PAIR["A"]}}, "only lora_A"),
    ],
)
def test_unsupported_peft_options_are_named(slots, tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        slots.read(write_peft(tmp_path, {Q: PAIR}, **config))


def test_damaged_and_pickled_folders_are_refused(slots, tmp_path):
    with pytest.raises(CheckpointError, match="not a folder with an adapter_config.json"):
        slots.read(tmp_path)
    weights = write_peft(tmp_path, {Q: PAIR}) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(CheckpointError, match="is damaged"):
        slots.read(tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="pickle"):
        slots.read(tmp_path)
