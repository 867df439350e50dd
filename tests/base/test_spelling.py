"""A user's object with a misspelt optional member is refused, and one with members of its own is not."""

import pytest

from tests.helpers import events, greedy, run
from tpullm import ConfigError, Engine
from tpullm.kernels.xla.attention import XlaAttention
from tpullm.testing import toy_engine


class InOrder:
    def order(self, requests, state):
        return requests

    def victim(self, running, state):
        return running[-1]


class Silent:
    def propose(self, contexts):
        return [[] for _ in contexts]


class OwnAttention:
    head_axis = XlaAttention().head_axis
    cache_type, prepare, attend = XlaAttention().cache_type, XlaAttention().prepare, XlaAttention().attend


def having(base, **members):
    return type("Mine", (base,), members)()


def method(*arguments):
    return []


@pytest.mark.parametrize(
    ("name", "meant"),
    [(name, "drop_blocks") for name in ("drop_block", "dropBlocks", "dorp_blocks", "drop", "drop_kv")]
    + [(name, "grant") for name in ("grants", "Grant", "grnat", "grant_tokens")],
)
def test_a_policys_misspelt_method_is_refused(name, meant):
    with pytest.raises(ConfigError, match=f"Mine has '{name}', .* did you mean '{meant}'"):
        toy_engine(scheduling_policy=having(InOrder, **{name: method}))


@pytest.mark.parametrize("name", ["hidden_layer", "hiddenLayers", "hiden_layers", "hidden_layer_ids"])
def test_a_drafters_misspelt_layers_are_refused(name):
    with pytest.raises(ConfigError, match="did you mean 'hidden_layers'"):
        toy_engine(speculative_config={"method": having(Silent, **{name: [0]})})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"extension": {"latent"}}, "did you mean 'extensions'"),
        (
            {"extensions": {"bidirectonal"}},
            "Mine.extensions must be one of 'bidirectional', 'gaps', 'latent'",
        ),
    ],
)
def test_a_back_ends_misspelt_member_is_refused(tiny_llama, members, message):
    with pytest.raises(ConfigError, match=message):
        Engine(tiny_llama, attention_backend=having(OwnAttention, **members))


def test_members_of_the_objects_own_are_left_alone():
    engine = toy_engine(
        scheduling_policy=having(
            InOrder, grants=[], _grant=method, report=method, drop_blocks=method, drop_oldest=method
        ),
        speculative_config={"method": having(Silent, hidden_size=8, num_hidden_layers=2, hidden_states={})},
    )
    assert engine.generate([1], greedy())[0].finished


def test_a_method_that_a_wrapper_passes_on_is_called():
    inner = having(InOrder, drop_blocks=lambda self, request, state: range(request.num_computed_tokens // 16))
    engine = toy_engine(
        scheduling_policy=having(InOrder, __getattr__=lambda self, name: getattr(inner, name))
    )
    engine.add_request([1] * 20, greedy(), request_id="a")
    assert events(run(engine), "dropped") == ["a"]
