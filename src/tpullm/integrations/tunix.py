"""A rollout engine for Tunix: `ClusterConfig(rollout_engine=functools.partial(Rollout, engine))`."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from tpullm.base.extras import needing_extra
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError, RequestError
from tpullm.outputs import CompletionOutput
from tpullm.params import SamplingParams

with needing_extra("tunix", "tpullm.integrations.tunix"):
    from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

Export = Callable[[Any], Mapping[str, Any]]
"""A function from Tunix's actor to tensors under the checkpoint's names."""

_UNSUPPORTED = {"beam_size": None, "return_logits": False, "num_logprobs": 1, "return_routed_experts": False}


class Rollout(BaseRollout):
    """Samples with `engine`, which takes the actor's weights now and after each update.

    Tunix gives all arguments but `engine` and `export`, whose default is its own for the actor's family.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        rollout_actor: Any,
        tokenizer: Any,
        mesh: object = None,
        rollout_config: RolloutConfig | None = None,
        export: Export | None = None,
    ) -> None:
        if jax.tree.leaves(nnx.state(rollout_actor, nnx.LoRAParam)):
            raise ConfigError("Rollout cannot take an actor with LoRA parameters; train all its weights")
        self._engine, self._tokenizer, self._export = engine, tokenizer, export or _export_of(rollout_actor)
        self._graph = nnx.graphdef(rollout_actor)
        self._rest = nnx.state(rollout_actor, nnx.Not(nnx.Param))
        self._released, self._num_calls = ExitStack(), 0
        self._logprobs = jax.jit(engine.model.logprobs)
        self.update_params(nnx.state(rollout_actor, nnx.Param))

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        rows = list(map(self._encode, prompts or ())) if prompt_token_ids is None else prompt_token_ids
        padded = np.full((len(rows), rollout_config.max_prompt_length), self.pad_id(), np.int32)
        for target, row in zip(padded, rows, strict=True):
            if len(row) > len(target):
                raise RequestError(f"a prompt of {len(row)} tokens is over max_prompt_length={len(target)}")
            target[len(target) - len(row) :] = row
        params = [self._params(rollout_config, seed) for seed in self._seeds(rollout_config.seed, len(rows))]
        outputs = self._engine.generate([{"prompt_token_ids": row} for row in rows], params, use_tqdm=False)
        samples = [output.outputs[0] for output in outputs]
        if errors := [sample.error for sample in samples if sample.error]:
            raise RequestError(f"a rollout failed: {errors[0]}")
        text_ids = [s.token_ids[:-1] if s.finish_reason == "stop" else s.token_ids for s in samples]
        return RolloutOutput(
            text=list(map(self._tokenizer.decode, text_ids)),
            logits=None,
            tokens=[np.array(sample.token_ids, np.int32) for sample in samples],
            left_padded_prompt_tokens=padded,
            logprobs=list(map(_chosen_logprobs, samples)) if rollout_config.return_logprobs else None,
            prompt_lengths=np.array(list(map(len, rows)), np.int32),
        )

    def get_per_token_logps(
        self, prompt_tokens: Int[Array, "batch prompt"], completion_tokens: Int[Array, "batch completion"]
    ) -> Float[Array, "batch completion"]:
        ids = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        # The padding's id may be a token too, so only the runs at the ends count as padding.
        real = ids != self.pad_id()
        mask = (real.cumsum(axis=1) > 0) & (real[:, ::-1].cumsum(axis=1)[:, ::-1] > 0)
        return self._logprobs(self._engine.params, ids, mask)[:, prompt_tokens.shape[1] - 1 :]

    def update_params(self, params: Any, filter_types: object = None) -> None:
        # Tunix forbids transfers here, and the engine lays weights out anew.
        with jax.transfer_guard("allow"):
            self._engine.update_weights(self._export(nnx.merge(self._graph, params, self._rest)))

    def release_for_training(self, free_weights: bool = True, src_state: object = None) -> None:
        """The engine keeps its weights, and gives up its KV pool."""
        self._released.enter_context(self._engine.released_pool())

    def restore_after_training(self) -> None:
        self._released.close()

    def close(self) -> None:
        """The engine stays open, since it is the caller's."""
        self._released.close()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Tunix sends weights only to a rollout that does not hold its actor."""

    def _encode(self, text: str) -> list[int]:
        """Encode a text with one BOS, as Tunix's own sampler does."""
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids(([bos] if bos else []) + self._tokenizer.encode(text))

    def _seeds(self, seed: Any, count: int) -> Sequence[int | None]:
        """Tunix repeats a prompt to get a group, so each row needs a seed of its own."""
        if seed is None:
            return [None] * count
        self._num_calls += 1
        is_key = isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
        words = np.ravel(jax.random.key_data(seed) if is_key else seed).tolist()
        return np.random.default_rng([*words, self._num_calls]).integers(2**62, size=count).tolist()

    def _params(self, config: RolloutConfig, seed: int | None) -> SamplingParams:
        for name, default in _UNSUPPORTED.items():
            value = getattr(config, name, default)
            if value != default:
                raise ConfigError(f"Rollout does not support RolloutConfig's {name}={value!r}")
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=0 if config.top_p is None else config.temperature,  # which is greedy, to Tunix
            top_p=config.top_p or 1,
            top_k=config.top_k or 0,
            seed=seed,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            ignore_eos=True,
            logprobs=0 if config.return_logprobs else None,
            detokenize=False,
        )


def _chosen_logprobs(sample: CompletionOutput) -> Float[np.ndarray, "tokens"]:
    entries = zip(sample.token_ids, sample.logprobs or (), strict=False)
    return np.array([entry[token_id].logprob for token_id, entry in entries], np.float32)


def _export_of(actor: Any) -> Export:
    family = type(actor).__module__.rpartition(".")[0]
    try:
        to_tensors, config = importlib.import_module(f"{family}.params").export_to_hf_state_dict, actor.config
    except (ImportError, AttributeError, TypeError):
        raise ConfigError(
            f"Tunix cannot export a {type(actor).__name__} under its checkpoint's names; "
            "give Rollout a function that does, as export="
        ) from None
    return lambda model: to_tensors(model, config)
