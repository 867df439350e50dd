"""Keeps the hosts of one engine honest: each runs the same script, so each must plan the same steps."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import jax
import numpy as np

from tpullm.engine.changes import Observer, StepInputs
from tpullm.errors import ConfigError, LockstepError
from tpullm.executor.compat import coordination_store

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

    def before_warmup(self) -> None:
        self._agree("warmup()")

    def before_execute(self, inputs: StepInputs) -> None:
        plan, admitted = inputs.decision.plan, inputs.decision.admitted
        identities = [sample.kv_identity(0, sample.num_tokens).digest() for sample in admitted]
        contents = b"".join(_bytes_of((identities, plan.copies, inputs.batch, inputs.sampling)))
        digest = hashlib.sha256(contents).hexdigest()[:16]
        self._agree(f"a step of {len(plan.rows)} rows and {plan.num_tokens} tokens ({digest})")

    def _agree(self, action: str) -> None:
        if len(set(answers := self._exchange(action))) > 1:
            raise _diverged(answers)

    def _exchange(self, value: str) -> list[str]:
        """Publish a value, and return every host's."""
        seconds = os.environ.get(TIMEOUT_VARIABLE, "600")
        if not seconds.isdecimal():
            raise ConfigError(f"{TIMEOUT_VARIABLE} must be a whole number of seconds, got {seconds!r}")
        self._round += 1
        self._store.key_value_set(self._key(self._round, jax.process_index()), value)
        answers = []
        for host in range(jax.process_count()):
            key = self._key(self._round, host)
            try:
                answers.append(self._store.blocking_key_value_get(key, 1000 * int(seconds)))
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


def _bytes_of(value: object) -> Iterator[bytes]:
    """Spell out the fields that a value compares by. A user's function has no spelling that hosts share."""
    if isinstance(value, np.ndarray):
        yield value.tobytes()
    elif is_dataclass(value) and not callable(value):
        yield from _bytes_of([getattr(value, field.name) for field in fields(value) if field.compare])
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _bytes_of(item)
    elif not callable(value):
        yield repr(value).encode()


def _diverged(answers: list[str]) -> LockstepError:
    hosts = "; ".join(f"host {host} is at {answer}" for host, answer in enumerate(answers))
    return LockstepError(
        f"the hosts have diverged: {hosts}. Every host must make the same calls in the same order."
    )
