"""What a block's KV was computed from, spelt out. The invariants judge hashes by it, so it uses none."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tpullm.sched.request import Sample


class Contents(NamedTuple):
    """It holds no request, so a cached block keeps no picture or adapter alive."""

    salt: str | None
    adapter: bytes | None
    steering: Mapping[int, bytes]
    edit: Sequence[object]
    text: Sequence[int]
    picture: Sequence[tuple[int, bytes]]
    prefix: Sequence[bytes]
    """The name of the block before, whose own contents are checked in turn."""

    @classmethod
    def of(cls, sample: Sample, index: int, block_size: int) -> "Contents":
        spec, start, end = sample.request.spec, index * block_size, (index + 1) * block_size
        return cls(
            spec.cache_salt,
            spec.adapter.key if spec.adapter else None,
            spec.steering_bytes,
            spec.hooks.changes_kv,
            sample.tokens(start, end),
            [(span.start, span.input.key) for span in spec.spans_in(start, end)],
            sample.block_hashes[max(index - 1, 0) : index],
        )

    def differences(self, other: "Contents") -> list[str]:
        return [name for name, ours, theirs in zip(self._fields, self, other, strict=True) if ours != theirs]
