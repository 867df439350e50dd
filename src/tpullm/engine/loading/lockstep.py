"""Keeps the hosts of one engine honest: each runs the same script, so each must plan the same steps."""

import hashlib
import itertools
import os

import jax

from tpullm.batch.inputs import Batch
from tpullm.batch.sampling import SamplingMetadata
from tpullm.engine.observer import Observer
from tpullm.errors import ConfigError, LockstepError
from tpullm.executor.compat import coordination_store
from tpullm.sched.planner import Decision

TIMEOUT_VARIABLE = "TPULLM_LOCKSTEP_TIMEOUT"
_engines = itertools.count()


class Lockstep(Observer):
    """Hosts compare notes before every program that has a collective, where a difference would hang."""

    def __init__(self) -> None:
        self._store, self._name, self._round = coordination_store(), f"tpullm/{next(_engines)}", 0

    def smallest(self, value: int) -> int:
        answers = self._exchange(str(value))
        if not all(map(str.isdecimal, answers)):
            raise _diverged(answers)
        return min(map(int, answers))

    def warming_up(self) -> None:
        self._agree("warmup()")

    def reserved(self, decision: Decision, batch: Batch, sampling: SamplingMetadata) -> None:
        s, digest = sampling, hashlib.sha256(repr(sampling.num_logprobs).encode())
        arrays = [
            batch.token_ids,
            batch.positions,
            batch.logits_indices,
            s.temperature,
            s.top_p,
            s.min_p,
            s.top_k,
            s.seeds,
            s.counters,
        ]
        arrays += [array for group in batch.groups for array in (group.seq_lens, group.block_tables)]
        arrays += [s.masks.draws, s.masks.bits] if s.masks else []
        arrays += [a for e in (s.bias, s.penalties) if e for a in (e.draws, e.token_ids, e.penalty, e.shift)]
        arrays += [steer.vector for steer in batch.steering]
        arrays += [a for a in (batch.adapter_indices, batch.rope_positions) if a is not None]
        arrays += [loop.rows, loop.num_steps, loop.stop_ids, loop.penalties] if (loop := batch.loop) else []
        keys = [job.key for job in decision.plan.encodes] + [adapter.key for adapter in batch.adapters]
        keys += [
            function.key
            for function in (*(edit.function for edit in batch.interventions.edits), *s.transforms.values())
        ]
        hooks = (
            batch.interventions.captures,
            [edit[:2] for edit in batch.interventions.edits],
            batch.interventions.depths,
            s.wants_entropies,
            s.wants_permitted,
        )
        digest.update(
            repr((keys, hooks, batch.inserts, batch.taps, [steer[:2] for steer in batch.steering])).encode()
        )
        for array in arrays:
            digest.update(array.tobytes())
        plan = decision.plan
        self._agree(
            f"a step of {len(plan.rows)} rows and {plan.num_tokens} tokens ({digest.hexdigest()[:16]})"
        )

    def _agree(self, action: str) -> None:
        if len(set(answers := self._exchange(action))) > 1:
            raise _diverged(answers)

    def _exchange(self, value: str) -> list[str]:
        """Every host's value."""
        seconds = os.environ.get(TIMEOUT_VARIABLE, "600")
        if not seconds.isdecimal():
            raise ConfigError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, got {seconds!r}")
        self._round += 1
        self._store.key_value_set(self._key(self._round, jax.process_index()), value)
        answers = []
        for host in range(jax.process_count()):
            try:
                answers.append(
                    self._store.blocking_key_value_get(self._key(self._round, host), 1000 * int(seconds))
                )
            except jax.errors.JaxRuntimeError as error:
                raise LockstepError(
                    f"host {host} did not join this one for {value} within {seconds} s. Every host must "
                    f"make the same calls; if it is only slow, raise {TIMEOUT_VARIABLE}."
                ) from error
        # Everyone has reached this round, so nobody still needs the last.
        self._store.key_value_delete(self._key(self._round - 1, jax.process_index()))
        return answers

    def _key(self, round_: int, host: int) -> str:
        return f"{self._name}/{round_}/{host}"


def _diverged(answers: list[str]) -> LockstepError:
    hosts = "; ".join(f"host {host} is at {answer}" for host, answer in enumerate(answers))
    return LockstepError(
        f"the hosts have diverged: {hosts}. Every host must make the same calls in the same order."
    )
