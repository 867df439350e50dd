"""A workload is a list of requests, each with its lengths and the time at which it arrives."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tpullm.base.arguments import config_check as check
from tpullm.errors import ConfigError

Lengths = int | tuple[int, int] | str | Callable[[np.random.Generator], int]
"""A number, an inclusive range, "64-512", "lognormal:MEDIAN:SIGMA", or a function that draws one."""

MAX_LENGTH = 2**24


@dataclass(frozen=True, kw_only=True)
class Request:
    """A request has a `prompt`, or else `input_len` random tokens. Its output ignores EOS."""

    output_len: int
    input_len: int | None = None
    prompt: str | Sequence[int] | None = field(default=None, hash=False)
    arrival_time: float = 0.0
    """This is in seconds from the start of the run."""
    prefix_len: int = 0
    """This many random tokens go before the prompt, the same for all with this `prefix_id`."""
    prefix_id: str = ""
    priority: int = 0
    hash_ids: Sequence[int] = ()
    """Each stands for `hash_block_size` of the `input_len` tokens, the same in all requests that have it."""
    hash_block_size: int | None = None
    metadata: object = field(default=None, hash=False)
    """This goes to `add_request`, for a policy to read."""

    def __post_init__(self) -> None:
        if (self.input_len is None) == (self.prompt is None):
            raise ConfigError("a request needs either input_len or prompt")
        cleaned: dict[str, object] = {
            "output_len": check.integer("output_len", self.output_len, 1, MAX_LENGTH),
            "arrival_time": check.number("arrival_time", self.arrival_time, 0),
            "prefix_len": check.integer("prefix_len", self.prefix_len, 0, MAX_LENGTH),
            "priority": check.integer("priority", self.priority),
        }
        if self.input_len is not None:
            cleaned["input_len"] = check.integer("input_len", self.input_len, 1, MAX_LENGTH)
        elif not isinstance(self.prompt, str):
            cleaned["prompt"] = check.token_ids("prompt", self.prompt, 2**31)
        if not isinstance(self.prefix_id, str):
            raise check.refuse("prefix_id", self.prefix_id, "a string")
        ids = check.items("hash_ids", self.hash_ids, "a list of whole numbers")
        cleaned["hash_ids"] = tuple(check.integer("each of hash_ids", id_, 0, 2**64 - 1) for id_ in ids)
        if ids or self.hash_block_size is not None:
            cleaned["hash_block_size"] = check.integer("hash_block_size", self.hash_block_size, 1, MAX_LENGTH)
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)
        if self.hash_ids:
            self._check_hash_ids_fit()

    def _check_hash_ids_fit(self) -> None:
        if self.input_len is None or self.hash_block_size is None:
            raise ConfigError("hash_ids stand for random tokens, so they go with input_len and not a prompt")
        if len(self.hash_ids) > (num_blocks := math.ceil(self.input_len / self.hash_block_size)):
            raise ConfigError(
                f"there are {len(self.hash_ids)} hash_ids, and input_len={self.input_len} has room for "
                f"{num_blocks} with hash_block_size={self.hash_block_size}"
            )


def synthetic(
    num_requests: int,
    input_len: Lengths,
    output_len: Lengths,
    *,
    request_rate: float = math.inf,
    burstiness: float = 1.0,
    prefix_len: int = 0,
    num_prefixes: int = 1,
    seed: int = 0,
) -> list[Request]:
    """Make random requests that arrive at `request_rate` a second, or all at once.

    The gaps between them follow a gamma distribution of shape `burstiness`: 1 is a Poisson process, less is
    burstier, and infinity is a steady beat. Each prompt follows one of `num_prefixes` shared prefixes.
    """
    count = check.integer("num_requests", num_requests, 1, 10**7)
    check.integer("num_prefixes", num_prefixes, 1, 10**7)
    if num_prefixes > 1 and not prefix_len:
        raise ConfigError(f"num_prefixes={num_prefixes} does nothing without a prefix_len")
    # A stream for each, so that changing one setting leaves the other draws as they were.
    inputs, outputs, gaps, prefixes = np.random.default_rng(check.integer("seed", seed, 0)).spawn(4)
    draw_input = _length_distribution("input_len", input_len)
    draw_output = _length_distribution("output_len", output_len)
    return [
        Request(
            input_len=draw_input(inputs),
            output_len=draw_output(outputs),
            arrival_time=time,
            prefix_len=prefix_len,
            prefix_id=str(prefixes.integers(num_prefixes)) if prefix_len else "",
        )
        for time in _arrivals(count, request_rate, burstiness, gaps)
    ]


def _arrivals(count: int, rate: float, burstiness: float, rng: np.random.Generator) -> list[float]:
    """As in vLLM, the times are stretched so that the last is `count / rate`, whatever the seed."""
    check.number("request_rate", rate, 1e-9, math.inf)
    check.number("burstiness", burstiness, 0.01, math.inf)
    if rate == math.inf:
        if burstiness != 1:
            raise ConfigError(f"burstiness={burstiness} does nothing without a request_rate")
        return [0.0] * count
    gaps = np.ones(count) if burstiness == math.inf else rng.gamma(burstiness, size=count) + 1e-300
    times = np.cumsum(gaps)
    return (times / times[-1] * (count / rate)).tolist()


def _length_distribution(name: str, lengths: object) -> Callable[[np.random.Generator], int]:
    if callable(lengths):
        return lengths
    as_written = lengths
    if isinstance(lengths, str):
        if match := re.fullmatch(r"lognormal:(\d{1,8}):(\d(?:\.\d+)?)", lengths):
            median = check.integer(f"the median of {name}", int(match[1]), 1)
            sigma = float(match[2])
            return lambda rng: min(MAX_LENGTH, max(1, round(rng.lognormal(math.log(median), sigma))))
        if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", lengths):
            lengths = int(match[1]), int(match[2] or match[1])
    ends = lengths if isinstance(lengths, (tuple, list)) else (lengths, lengths)
    if len(ends) != 2 or isinstance(lengths, str):
        wanted = 'a number, a range such as "64-512", or "lognormal:MEDIAN:SIGMA"'
        raise check.refuse(name, as_written, wanted)
    low = check.integer(name, ends[0], 1, MAX_LENGTH)
    high = check.integer(f"the upper end of {name}", ends[1], low, MAX_LENGTH)
    return lambda rng: int(rng.integers(low, high + 1))
