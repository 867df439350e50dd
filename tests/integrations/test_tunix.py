"""Tunix's own GRPOLearner, with its own Llama as the actor."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

from tests.tiny_models import CONFIG, write_tiny_llama
from tpullm import ConfigError, Engine, RequestError, TpullmError

pytestmark = [pytest.mark.tunix, pytest.mark.thorough]


@pytest.fixture
def cluster(tmp_path):
    import transformers
    import tunix
    from tunix.models.llama3 import model, params
    from tunix.rl.rl_cluster import Role

    from tpullm.integrations.tunix import Rollout

    theta = 1_000_000  # Tunix's Llama uses this one, whatever its config says
    folder = write_tiny_llama(tmp_path / "actor", rope_theta=theta)
    sizes = ("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
    config = model.ModelConfig(*(CONFIG[key] for key in sizes), 8, 2, theta, 1e-5)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    actor = params.create_model_from_safe_tensors(str(folder), config, mesh, np.float32)
    # Other weights than the actor's, which must replace them.
    engine = Engine(write_tiny_llama(tmp_path / "other", seed=1, rope_theta=theta), skip_tokenizer_init=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.pad_token, tokenizer.eos_token = tokenizer.convert_ids_to_tokens([1, 1])
    settings = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys([Role.ACTOR, Role.REFERENCE, Role.ROLLOUT], mesh),
        rollout_engine=partial(Rollout, engine),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(2e-2), max_steps=8, eval_every_n_steps=99
        ),
        rollout_config=tunix.RolloutConfig(
            max_tokens_to_generate=6, max_prompt_length=16, temperature=1.0, seed=0, return_logprobs=True
        ),
    )
    return engine, tunix.RLCluster(actor=actor, tokenizer=tokenizer, cluster_config=settings)


def gaps_to_the_actor(cluster):
    """Of the sampled logprobs, and of those that are computed afterwards."""
    made = cluster.generate(["one", "one", "the cat"])
    assert made.tokens[0].tolist() != made.tokens[1].tolist()
    tokens = np.array([np.pad(row, (0, 6 - len(row)), constant_values=1) for row in made.tokens])
    theirs = np.array(cluster.get_actor_per_token_logps(made.left_padded_prompt_tokens, tokens, 1, 1))
    ours = np.array(cluster.rollout.get_per_token_logps(made.left_padded_prompt_tokens, tokens))
    sampled = np.array([np.pad(row, (0, 6 - len(row))) for row in made.logprobs])
    return [np.abs(logprobs - theirs)[tokens != 1].max() for logprobs in (sampled, ours)]


def test_grpo_learns_and_the_engine_follows_the_actor(cluster):
    import tunix

    engine, cluster = cluster
    assert max(gaps_to_the_actor(cluster)) < 1e-4
    rewards = []

    def letters(prompts, completions, **_):
        rewards.append([sum(map(str.isalpha, text)) for text in completions])
        return rewards[-1]

    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=16, beta=0.0), letters)
    learner.train([{"prompts": np.array(["one", "the cat"])}] * 8)
    assert len(rewards) == 8 and np.mean(rewards[-1]) > 1.5 * np.mean(rewards[0])
    assert engine.generate([5])[0].outputs[0].weight_versions[0] >= 9
    assert max(gaps_to_the_actor(cluster)) < 1e-4


def test_what_it_cannot_do_is_refused(cluster):
    import tunix

    engine, cluster = cluster
    with pytest.raises(RequestError, match="max_prompt_length=16"):
        cluster.generate(["a b c " * 20])
    with pytest.raises(ConfigError, match="beam_size"):
        cluster.rollout.generate(["a"], tunix.RolloutConfig(beam_size=2))
    cluster.release_rollout_for_training()
    with pytest.raises(TpullmError, match="released_pool"):
        engine.generate([5])
    assert len(cluster.generate(["a"]).tokens) == 1
