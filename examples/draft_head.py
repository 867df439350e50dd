"""Train an EAGLE-3 head on a model's own answers, save it in the published layout, and time it.

python examples/draft_head.py FOLDER
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.numpy import save_file

import tpullm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [1, 14, 29]
SITES = [f"layers.{layer}.resid_post" for layer in LAYERS]
HEADS, HEAD_DIM, MLP, DRAFT_VOCAB, THETA = 6, 64, 768, 3072, 10_000.0
NEW_TOKENS, LENGTH, BATCH = 96, 112, 4

FORMS = [
    *("Explain {} simply.", "Why should we care about {}?", "Write a short story about {}."),
    *("Give me three facts about {}.", "Write an email to a friend about {}.", "How can I learn about {}?"),
    *("What is the history of {}?", "What are the pros and cons of {}?"),
]
TOPICS = """rain, volcanoes, bees, chess, coffee, sleep, the Moon, trains, bread, gardening, jazz, whales,
    glass, electricity, libraries, running, taxes, deserts, photography, vaccines, bridges, tea, forests,
    computers, money, poetry, football, rivers, cooking, dogs, maps, gravity, recycling, languages,
    bicycles, the Sun, farming, museums, friendship, robots, oceans, painting, clocks, democracy, mountains,
    cheese, swimming, the internet, birds, castles, solar power, cats, dancing, earthquakes, books,
    airplanes, yoga, chocolate, dinosaurs, schools, snow, cars, guitars, hospitals, stars, shopping, cinema,
    camping, paper, horses, the brain, cities, wind, sailing, mathematics, rice, television, trees,
    elections, phones, islands, theatre, exercise, fire, banks, flowers, pirates, ice, travel, spiders,
    music, water, plastic, fishing, dreams, salt, newspapers, planets, sheep, tennis, caves, sugar, roads,
    writing, lions, weather, wood, games, medicine, shoes, lakes, radio, apples, ships, ants, colours,
    steel, time"""


def prompts(engine, topics):
    """Return chat prompts with a short system message. The usual one would be a fifth of the work."""
    chats = (
        [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": form.format(topic)}]
        for topic, form in itertools.product(topics, FORMS)
    )
    return [engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]


def collect(engine, texts):
    """Sample answers. Return their ids, a mask of the answers, and the hidden states of every token.

    A token's states are the three layers that the draft head reads, and then the LM head's input.
    """
    params = tpullm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, capture=[*SITES, "final_norm"])
    width = engine.hidden_size
    ids, real = np.zeros((2, len(texts), LENGTH + 1), np.int32)
    states = np.zeros((len(texts), LENGTH + 1, 4 * width), jnp.bfloat16)
    for i, output in engine.as_completed(texts, params):
        rows = np.hstack([output.captured[site] for site in (*SITES, "final_norm")])[: LENGTH + 1]
        tokens = (output.prompt_token_ids + output.outputs[0].token_ids)[: len(rows)]
        ids[i, : len(rows)], states[i, : len(rows)] = tokens, rows
        real[i, len(output.prompt_token_ids) - 1 : len(rows)] = 1
    return ids, real, states


def initial_weights(width, key):
    def matrix(rows, columns, gain=1.0):
        return (
            gain * jax.random.normal(jax.random.fold_in(key, rows + columns), (rows, columns)) / columns**0.5
        )

    # Queries and keys start alike, so that a position sees itself: its token has no other way in.
    inner, layer = HEADS * HEAD_DIM, {}
    layer |= {f"self_attn.{name}_proj": matrix(inner, 2 * width, 0.8) for name in "qk"}
    layer |= {"self_attn.v_proj": matrix(inner, 2 * width)[::-1], "self_attn.o_proj": matrix(width, inner)}
    layer |= {"mlp.gate_proj": matrix(MLP, width), "mlp.up_proj": matrix(MLP, width)[::-1]}
    layer |= {"mlp.down_proj": matrix(width, MLP, 0.3)}
    layer |= dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], jnp.ones(width))
    return {
        "fc": matrix(width, 3 * width, 0.5),
        "norm": jnp.ones(width),
        **{f"midlayer.{k}": w for k, w in layer.items()},
    }


def norm(x, gain):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def layer(weights, features, embeds):
    """Predict the next position's features. All arrays are [batch, length, width]."""
    w = {name.removeprefix("midlayer."): array for name, array in weights.items()}
    both = jnp.concatenate([norm(embeds, w["input_layernorm"]), norm(features, w["hidden_norm"])], -1)
    q, k, v = ((both @ w[f"self_attn.{n}_proj"].T).reshape(*both.shape[:2], HEADS, HEAD_DIM) for n in "qkv")
    angles = np.arange(both.shape[1])[:, None, None] * THETA ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos, sin = (np.tile(wave(angles), 2).astype(np.float32) for wave in (np.cos, np.sin))
    q, k = (
        x * cos + jnp.concatenate([-x[..., HEAD_DIM // 2 :], x[..., : HEAD_DIM // 2]], -1) * sin
        for x in (q, k)
    )
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*both.shape[:2], -1)
    x = features + mixed @ w["self_attn.o_proj"].T
    y = norm(x, w["post_attention_layernorm"])
    return x + (jax.nn.silu(y @ w["mlp.gate_proj"].T) * (y @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T


def train(table, ids, real, states, steps):
    """Train the head and return its tensors. `table` is the model's embedding, which is also its LM head."""
    width, rng = table.shape[1], np.random.default_rng(0)
    counts = np.bincount(ids[real > 0], minlength=len(table))
    known = np.sort(
        np.argsort(-counts, kind="stable")[:DRAFT_VOCAB]
    )  # the head drafts only the commonest ids
    sample = states[:64][real[:64] > 0].astype(np.float32)
    # The residual stream's numbers differ greatly in size, so each is scaled. `fc` takes that in later.
    scale = 1 / np.sqrt((sample[:, : 3 * width] ** 2).mean(0))
    final = np.sqrt((sample[:, 3 * width :] ** 2).mean(0))
    head = table[known] * final
    head -= head.mean(0)

    def loss(weights, embeds, real, states, key):
        inputs, teacher = states[:, :-1, : 3 * width] * scale, states[:, 1:, 3 * width :] / final
        inputs += 0.5 * jax.random.normal(key, inputs.shape)  # or so little text would be learnt by heart
        # The target is a little sharper than the model, since drafts are greedy.
        wanted = jax.nn.softmax(teacher @ head.T / 0.7)
        first = layer(weights, inputs @ weights["fc"].T, embeds[:, 1:])
        # Later drafts start from the head's own guess, so half of the batch practises that too.
        half = slice(BATCH // 2)
        second = layer(weights, first[half, :-1], embeds[half, 2:])
        total, hits = 0.0, []
        for x, rows in ((first, np.s_[:, :]), (second, np.s_[half, 1:])):
            guess, mask = norm(x, weights["norm"]), real[:, 1:][rows] > 0
            logits = guess @ head.T
            feature_errors = ((guess - teacher[rows]) ** 2).mean(-1)
            errors = optax.softmax_cross_entropy(logits, wanted[rows]) + 2 * feature_errors
            total += errors.mean(where=mask) * len(x) / BATCH
            hits.append((logits.argmax(-1) == wanted[rows].argmax(-1)).mean(where=mask))
        return total, jnp.stack(hits)

    @jax.jit
    def update(weights, state, embeds, real, states, key):
        gradients, hits = jax.grad(loss, has_aux=True)(weights, embeds, real, states.astype(jnp.float32), key)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, hits

    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, 1 + steps // 20, 2 + steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.1))
    weights, history = initial_weights(width, jax.random.key(0)), []
    state, order = optimizer.init(weights), (i for _ in itertools.count() for i in rng.permutation(len(ids)))
    for step in range(1, steps + 1):
        rows = list(itertools.islice(order, BATCH))
        weights, state, hits = update(
            weights, state, table[ids[rows]], real[rows], states[rows], jax.random.key(step)
        )
        history.append(np.asarray(hits))
        if step % 100 == 0:
            print(
                f"step {step}: first and second drafts right {np.mean(history[-100:], 0).round(2)}",
                flush=True,
            )
    weights |= {"fc": weights["fc"] * scale, "lm_head": head}
    tensors = {f"{name}.weight": np.asarray(array).astype(jnp.bfloat16) for name, array in weights.items()}
    return tensors | {"d2t": known - np.arange(len(known)), "t2d": np.isin(np.arange(len(table)), known)}


def save(folder, engine, tensors):
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": engine.hidden_size,
        "vocab_size": engine.vocab_size,
        "draft_vocab_size": DRAFT_VOCAB,
        "num_attention_heads": HEADS,
        "head_dim": HEAD_DIM,
        "intermediate_size": MLP,
        "rope_theta": THETA,
        "rms_norm_eps": 1e-5,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": LAYERS},
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def compare(plain, folder, texts):
    """Time one request at a time with and without the head. The first request only compiles."""
    drafting = tpullm.Engine(MODEL, speculative_config={"method": "eagle3", "model": folder})
    params = tpullm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS)
    seconds = np.zeros((1 + len(texts), 2))
    for row, text in zip(seconds, [texts[-1], *texts], strict=True):
        answers = []
        for side, engine in enumerate((plain, drafting)):
            engine.reset_prefix_cache()
            start = time.perf_counter()
            answers += engine.generate([text], params, use_tqdm=False)[0].outputs
            row[side] = time.perf_counter() - start
        assert answers[0] == answers[1]
    stats, (without, with_head) = drafting.stats(), seconds[1:].sum(0)
    per_step = stats.num_generated_tokens / drafting.state().num_steps
    print(
        f"{stats.draft_acceptance_rate:.0%} of drafts accepted, {per_step:.2f} tokens a step, "
        f"{without / with_head:.2f}x the speed"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the head")
    parser.add_argument("--topics", type=int, default=110, help="to train on; each gives eight prompts")
    parser.add_argument("--steps", type=int, default=1100)
    parser.add_argument("--tests", type=int, default=8, help="prompts on other topics, to time")
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")
    engine, topics = tpullm.Engine(MODEL, max_num_seqs=64), [topic.strip() for topic in TOPICS.split(",")]
    table = np.asarray(engine.params["ends"]["embedding"]["rows"]["weight"], np.float32)
    data = collect(engine, prompts(engine, topics[:-8][: args.topics]))
    print(f"{data[1].sum():,} tokens sampled", flush=True)
    save(args.folder, engine, train(table, *data, args.steps))
    compare(engine, args.folder, prompts(engine, topics[-8:])[:: len(FORMS) + 1][: args.tests])


if __name__ == "__main__":
    main()
