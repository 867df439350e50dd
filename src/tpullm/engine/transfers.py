"""Sizes the tier in the host's memory, and has the executors move its pages."""

from collections.abc import Sequence
from dataclasses import replace

from tpullm.batch.executor import PoolOwner
from tpullm.batch.plan import Transfer
from tpullm.config import Limits
from tpullm.errors import ConfigError
from tpullm.sched.host_tier import HostPage


def with_host_tier(limits: Limits, num_bytes: int, owners: Sequence[PoolOwner]) -> Limits:
    """Note in the limits how large the tier and its pages are. A page has a drafter's KV too."""
    if not num_bytes:
        return limits
    if not limits.copies_blocks:
        raise ConfigError("kv_offload_bytes needs an attention back end whose cache has an axis of blocks")
    pools = [*range(len(limits.pools)), None]
    *page_bytes, state_bytes = (sum(owner.page_bytes(pool) for owner in owners) for pool in pools)
    least = sum(page_bytes[group.pool] for group in limits.groups) + state_bytes
    if num_bytes < least:
        raise ConfigError(f"kv_offload_bytes={num_bytes:,} holds no hit: one block's takes {least:,} bytes")
    return replace(limits, offload_bytes=num_bytes, page_bytes=tuple(page_bytes), state_bytes=state_bytes)


def move_pages(transfers: Sequence[Transfer], pages: Sequence[HostPage], owners: Sequence[PoolOwner]) -> None:
    """Make a plan's transfers. The offloads come first in it, since a load may overwrite their blocks."""
    count = sum(transfer.kind == "offload" for transfer in transfers)
    for index, owner in enumerate(owners):
        for page, data in zip(pages[:count], owner.read_pages(transfers[:count]), strict=True):
            page.data.append(data)
        owner.write_pages(transfers[count:], [page.data[index] for page in pages[count:]])


def warmup_transfers(limits: Limits, owners: Sequence[PoolOwner]) -> None:
    """Compile the transfers, by reading a page of each pool and writing it back."""
    places = [(blocks.start, False) for blocks in limits.pools] + [(0, True)] * bool(limits.num_states)
    transfers = [Transfer("load", block, is_state, 0, (0, b"")) for block, is_state in places]
    for owner in owners:
        owner.write_pages(transfers, owner.read_pages(transfers))
