"""Every error that tpullm raises on purpose."""

from collections.abc import Iterable


class TpullmError(Exception):
    """The base of tpullm's errors."""


class ConfigError(TpullmError, ValueError):
    """An engine cannot be built with these arguments."""


class RequestError(TpullmError, ValueError):
    """A request was refused, or failed while `stream` was running it."""


class PromptTooLongError(RequestError):
    """A prompt does not fit the model's context, or the KV pool."""


class CheckpointError(TpullmError, ValueError):
    """A model's files are missing, damaged or of a kind that tpullm does not read."""


class PolicyError(TpullmError):
    """A user's scheduling policy raised, or returned something that it was not offered."""


class ExecutorError(TpullmError):
    """An executor's result does not fit the step that it was given."""


class OutOfMemoryError(TpullmError, RuntimeError):
    """A device could not allocate what a call needed."""


class NonFiniteError(TpullmError, FloatingPointError):
    """A trainer met a loss, a gradient or an update that is not finite. No weight has changed."""


class LockstepError(TpullmError):
    """The hosts of one engine are no longer doing the same thing."""


class TraceError(TpullmError, ValueError):
    """A file is not a readable trace, or its replay departs from it."""


class InvariantViolation(TpullmError, AssertionError):
    """The engine broke one of the rules in docs/invariants.md."""

    def __init__(
        self,
        rule: str,
        detail: str,
        step: int | None = None,
        request_ids: Iterable[str] = (),
        block_ids: Iterable[int] = (),
    ) -> None:
        self.rule, self.detail, self.step = rule, detail, step
        self.request_ids, self.block_ids = tuple(request_ids), tuple(block_ids)
        super().__init__(rule, detail, step, self.request_ids, self.block_ids)

    def __str__(self) -> str:
        where = "" if self.step is None else f" at step {self.step}"
        requests = f"; requests {list(self.request_ids)}" if self.request_ids else ""
        blocks = f"; blocks {list(self.block_ids)}" if self.block_ids else ""
        return f"{self.rule} broken{where}: {self.detail}{requests}{blocks}"
