"""A tiny model with a changed attention learns to reverse four digits, and is then served with paged KV."""

import jax
import numpy as np
import optax

from tpullm import Engine, SamplingParams
from tpullm import layers as nn

WIDTH, HEADS, HEAD_DIM, DIGITS, SEPARATOR = 32, 4, 8, 4, 10


class ExclusiveAttention(nn.Attention):
    """Removes from each head's output its component along the token's own value."""

    def mixed(self, projected, rotation, attend, params):
        def exclusive(q, k, v, params):
            out = attend(q, k, v, params)
            return out - v * (out * v).sum(-1, keepdims=True) / ((v * v).sum(-1, keepdims=True) + 1e-4)

        return super().mixed(projected, rotation, exclusive, params)


def layer(at):
    spec = nn.AttentionSpec(HEADS, HEADS, HEAD_DIM, scale=HEAD_DIM**-0.5)
    attention = ExclusiveAttention.load(at / "self_attn", spec, WIDTH, bias=True)
    return nn.Layer(
        nn.Mixer(nn.RMSNorm(at / "attn_norm", WIDTH, 1e-6), attention, nn.Rope.plain(HEAD_DIM, theta=30)),
        nn.FeedForward(nn.RMSNorm(at / "mlp_norm", WIDTH, 1e-6), nn.GatedMLP(at / "mlp", WIDTH, 64, "silu")),
    )


def tiny(loader):
    tables = nn.load_tables(loader / "embed_tokens", loader / "lm_head", SEPARATOR + 1, WIDTH, tied=False)
    ends = nn.Ends(tables, nn.RMSNorm(loader / "norm", WIDTH, 1e-6))
    return nn.Decoder(ends, [layer(loader / "layers" / i) for i in range(2)], max_length=16)


def sequences(rng, count):
    digits = rng.integers(SEPARATOR, size=(count, DIGITS))
    return np.concatenate([digits, np.full((count, 1), SEPARATOR), digits[:, ::-1]], axis=1)


def train(engine, steps):
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    )

    def loss(params, ids):
        return -engine.model.logprobs(params, ids, np.ones(ids.shape))[:, DIGITS:].mean()

    @jax.jit
    def step(params, state, ids):
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, value

    params, rng = engine.params, np.random.default_rng(0)
    state = optimizer.init(params)
    for _ in range(steps):
        params, state, value = step(params, state, sequences(rng, 32))
    engine.update_weights(params)
    return float(value)


def main():
    engine = Engine.from_module(tiny, block_size=4, max_num_batched_tokens=8)
    print(f"loss after training: {train(engine, 300):.4f}")

    prompts = sequences(np.random.default_rng(1), 8)[:, : DIGITS + 1]
    outputs = engine.generate(prompts.tolist(), SamplingParams(temperature=0, max_tokens=DIGITS, logprobs=0))
    answers = np.array([output.outputs[0].token_ids for output in outputs])
    print(f"{prompts[0, :DIGITS]} -> {answers[0]}")

    ids = np.concatenate([prompts, answers], axis=1)
    dense = engine.model.logprobs(engine.params, ids, np.ones_like(ids))[:, DIGITS:].sum(axis=1)
    paged = np.array([output.outputs[0].cumulative_logprob for output in outputs])
    print(f"paged and dense logprobs differ by {np.abs(paged - dense).max():.0e}")
    return engine, ids


if __name__ == "__main__":
    main()
