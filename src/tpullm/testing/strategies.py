"""Hypothesis strategies for small engines and awkward requests."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hypothesis import HealthCheck
from hypothesis import strategies as st

from tpullm.compression import H2O, TOVA, KeyNorm, KVCompression, SnapKV, StreamingLLM
from tpullm.config import CacheGroup
from tpullm.params import REWEIGHING, StructuredOutputsParams
from tpullm.testing.job import PLACEHOLDER, Processor
from tpullm.testing.scenario import MAX_MODEL_LEN, SMALL_TOY
from tpullm.testing.toy import ToyModel

SETTINGS: dict[str, Any] = {
    "database": None,
    "deadline": None,
    "report_multiple_bugs": False,
    "suppress_health_check": list(HealthCheck),
}
"""The machine and the soak share these settings: an example may be slow, and none is stored."""

_TOKENS = st.integers(0, SMALL_TOY.vocab_size - 1)
_TEXTS = st.text("abcd", min_size=1, max_size=2)
_AMOUNTS = st.sampled_from([0.5, -1.0])
_IMAGES = st.sampled_from([(0, 1, 3), (0, 1, 3), (1, 1, 3), (0, 2, 2), (1, 1, 1)])
DEVICE_FEATURES: list[dict[str, Any]] = [
    {"seed": 0, "logprobs": 1},
    {"seed": 1, "record_choices": True},
    {"capture": ["*"], "prompt_logprobs": 1},
    {"edit": {"*": 0.5}, "logprobs": 1},
    {"hidden_states": [0]},
    {"steering": {0: 0.5}, "logprobs": 1},
    {"entropy": True, "allowed_token_ids": [0, 1, 3, 5]},
    {"logits_transform": 0.5, "seed": 2},
]
"""Each takes a path of its own on the device. A real model's requests mostly have the fields of one."""


@dataclass(frozen=True)
class Abilities:
    """What requests may ask of a model. The defaults are the small toy's."""

    sites: tuple[str, ...] = ("layers.0.resid_post", "layers.1.resid_post")
    text: bool = True
    images: bool = True
    adapters: bool = True
    on_device: bool = False
    """A real model takes transforms, and its few examples should dwell on the device."""


TOY_ABILITIES = Abilities()


def toy_models() -> st.SearchStrategy[ToyModel]:
    """Draw the small toy with full attention or windows and chunks, in one pool or two, recurrent or not."""
    limited = st.builds(CacheGroup, window=st.integers(1, 9)) | st.builds(CacheGroup, chunk=st.integers(2, 9))
    groups = st.tuples(st.just(CacheGroup()), limited) | st.lists(limited, min_size=1, max_size=2).map(tuple)
    groups |= limited.map(lambda group: (CacheGroup(), replace(group, pool=1)))
    snapshots = st.sampled_from([None, None, 4, 0])
    groups = st.just(SMALL_TOY.groups) | groups
    return st.builds(partial(replace, SMALL_TOY), groups=groups, snapshots=snapshots)


def engine_configs() -> st.SearchStrategy[dict[str, Any]]:
    """Draw options for `Engine` or `toy_engine` that are tight enough to chunk, evict and preempt."""
    limits = {
        "block_size": st.sampled_from([2, 1, 3, 4]),
        "num_blocks": st.integers(3, 24),
        "max_num_seqs": st.sampled_from([4, 1, 2, 8]),
        "max_num_batched_tokens": st.sampled_from([16, 1, 2, 3, 5, 8]),
    }
    caching = st.sampled_from([True, True, False])
    optional = {"enable_prefix_caching": caching, "scheduling_policy": st.just("priority")}
    return st.fixed_dictionaries(limits, optional=optional)


def prompts() -> st.SearchStrategy[list[int]]:
    """Draw token ids below 8. Most prompts start alike."""
    stems = st.sampled_from([[], [0] * 12, [1, 2] * 6, [1, 2, 3] * 4])
    parts = st.tuples(stems, st.integers(0, 12), st.lists(_TOKENS, min_size=1, max_size=5))
    return parts.map(lambda p: (p[0][: p[1]] + p[2])[: MAX_MODEL_LEN - 1])


@st.composite
def requests(draw: st.DrawFn, abilities: Abilities = TOY_ABILITIES) -> tuple[list[int], dict[str, Any]]:
    """Draw a prompt and keywords for `Scenario.add`. One with an adapter needs `max_loras`."""
    prompt, fields = draw(prompts()), draw(sampling_fields(abilities))
    kind = draw(st.sampled_from(["text", "text", "embedded", *["images"] * 2 * abilities.images]))
    if kind == "embedded" and "prompt_logprobs" not in fields:
        fields["embedded"] = True
    if kind == "images" and abilities.on_device and PLACEHOLDER not in prompt:
        prompt = [PLACEHOLDER, *prompt]
    count = prompt.count(PLACEHOLDER)
    if kind == "images" and 0 < count <= (MAX_MODEL_LEN - 1 - len(prompt)) // 3:
        fields["images"] = draw(st.lists(_IMAGES, min_size=count, max_size=count))
    if abilities.adapters and (lora := draw(st.sampled_from([None, None, None, 1, 2, 3]))):
        fields["lora"] = lora
    return prompt, fields


def compressions(abilities: Abilities = TOY_ABILITIES) -> st.SearchStrategy[KVCompression]:
    """Rounding decides between a real model's nearly equal scores, so it gets the method that reads none."""
    methods: list[Any] = [partial(StreamingLLM, sinks=1), partial(SnapKV, window=2), H2O, TOVA, KeyNorm]
    counts = st.none() | st.integers(1, 8)
    return st.sampled_from(methods[:1] if abilities.on_device else methods).flatmap(
        lambda method: st.builds(method, budget=st.integers(2, 5), start=counts, every=counts)
    )


@st.composite
def sampling_fields(draw: st.DrawFn, abilities: Abilities = TOY_ABILITIES) -> dict[str, Any]:
    """Draw arguments for SamplingParams that are greedy or seeded, as `Scenario.add` takes them."""
    features = {
        "n": st.integers(2, 3),
        "seed": st.integers(0, 3),
        "ignore_eos": st.just(True),
        "logprobs": st.integers(0, 2),
        "prompt_logprobs": st.integers(0, 2),
        "min_tokens": st.integers(1, 4),
        "stop_token_ids": st.lists(_TOKENS, min_size=1, max_size=2),
        "repetition_penalty": st.just(1.7),
        "frequency_penalty": st.just(1.1),
        "presence_penalty": st.just(-0.7),
        "logit_bias": st.dictionaries(_TOKENS, st.sampled_from([3.0, -3.0]), min_size=1, max_size=2),
        "allowed_token_ids": st.lists(_TOKENS, min_size=1, max_size=4),
        "hidden_states": st.sampled_from([[0], [1], [0, 1]]),
        "steering": st.dictionaries(st.integers(0, 1), _AMOUNTS, min_size=1),
        "logits_processors": st.builds(Processor, st.none() | st.integers(0, 3)).map(lambda p: [p]),
        "entropy": st.just(True),
        "record_choices": st.just(True),
        "kv_compression": compressions(abilities),
    }
    if abilities.sites:
        sites = st.sampled_from(abilities.sites) | st.just("*")
        features["capture"] = st.lists(sites, min_size=1, max_size=2, unique=True)
        features["edit"] = st.dictionaries(sites, _AMOUNTS, min_size=1, max_size=2)
    if abilities.on_device:
        features["logits_transform"] = _AMOUNTS
    if abilities.text:
        patterns = st.sampled_from(["[a-d]{2,9}", "(abc|d)+", "a[bc]dda*b"])
        features["structured_outputs"] = patterns.map(lambda r: StructuredOutputsParams(regex=r))
        features["stop"] = features["bad_words"] = st.lists(_TEXTS, min_size=1, max_size=2)
    names = draw(st.lists(st.sampled_from(list(features)), max_size=4, unique=True))
    if abilities.on_device:
        likely = draw(st.sampled_from([{}, *DEVICE_FEATURES]))
        names += [name for name in likely if name in features and name not in names]
    if "record_choices" in names:  # it is refused beside whatever changes the odds
        names = [name for name in names if name not in (*REWEIGHING, "kv_compression")]
    fields: dict[str, Any] = {"temperature": 0, **{name: draw(features[name]) for name in names}}
    fields["max_tokens"] = draw(st.integers(fields.get("min_tokens", 1), 12))
    if fields.keys() & {"capture", "hidden_states"} and "min_tokens" not in fields:
        fields["max_tokens"] = draw(st.sampled_from([fields["max_tokens"], 0]))
    if "seed" in fields:
        cut: dict[str, float] = draw(st.sampled_from([{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.2}]))
        fields |= {"temperature": 1.5, **cut}
    if "structured_outputs" in fields:
        fields.pop("ignore_eos", None)
    return fields
