"""Static counts of the Pallas kernel's inner loop beside JAX's own kernel. Nothing here is a timing.

Needs libtpu but no TPU. docs/kernel.md gives the command and explains the method.
"""

import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from tpullm.batch.inputs import Ragged
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.pallas import PallasAttention, Tile
from tpullm.tools.compile.topology import described_devices

SPEC = AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, scale=128**-0.5)
PAGING = Paging(1024, block_size=128, dtype=jnp.dtype("bfloat16"), max_rows=64, max_blocks_per_row=64)
SLOT_BYTES = 2 * SPEC.num_kv_heads * SPEC.head_dim * PAGING.dtype.itemsize
TOKENS = 512
BUNDLE_TARGET, BYTE_TARGET = 0.8, 1.1
# (queries, blocks) for JAX's kernel: those of its tuning table for this shape, ours, and others nearby.
JAX_TILES = {
    "decode": [(1, 4), (4, 4), (1, 8), (2, 8), (1, 16)],
    "prefill": [(32, 4), (32, 8), (64, 8), (128, 4), (128, 8), (256, 4)],
}


@dataclass
class Loop:
    """A loop of the final schedule."""

    bundles: list[str] = field(default_factory=list)
    """Its own, without those of the loops inside it."""
    slots: Counter[str] = field(default_factory=Counter)
    """The issue slots that those bundles use, by unit."""
    inner: list["Loop"] = field(default_factory=list)

    def has(self, instruction: str) -> bool:
        return any(instruction in b for b in self.bundles) or any(
            loop.has(instruction) for loop in self.inner
        )

    def with_matmuls(self) -> list["Loop"]:
        return [loop for loop in self.inner if loop.has("vmatmul")]

    def executed(self, trips: Callable[["Loop"], int]) -> Counter[str]:
        """Bundles and slots in one turn. Both sides of every branch count."""
        total = self.slots + Counter(bundles=len(self.bundles))
        for loop in self.inner:
            total.update({unit: n * trips(loop) for unit, n in loop.executed(trips).items()})
        return total


@dataclass(frozen=True)
class Count:
    """One turn of a kernel's loop over KV tiles, for all heads."""

    queries: int
    slots: int
    used: Counter[str]
    capacity: dict[str, int]
    around: int
    """Bundles outside that loop, paid once for each query tile."""

    def per_kv_token(self, shape: str, context: int | None = None) -> float:
        """For one decode row, or for 128 prefill queries. With `context`, `around` is spread over it."""
        bundles = self.used["bundles"] / self.slots + (self.around / context if context else 0)
        return bundles if shape == "decode" else bundles * 128 / self.queries

    def share(self, *names: str) -> float:
        (unit,) = set(names) & set(self.capacity)  # libtpu versions name the units differently
        return self.used[unit] / (self.capacity[unit] * self.used["bundles"])


def read_schedule(dump: Path, kernel: str) -> tuple[Loop, dict[str, int]]:
    """The kernel's tree of loops, and each unit's slots in a bundle."""
    (listing,) = (p for p in dump.glob(f"*-{kernel}*-final_bundles.txt") if "analysis" not in p.name)
    (table,) = dump.glob(f"*-{kernel}*-final_hlo-static-per-bundle-utilization.txt")
    _, names, sizes, _, *usage = table.read_text().splitlines()
    units = names.replace(" ", "").split(",")
    stack = [Loop()]
    for line in listing.read_text().splitlines():
        if not (match := re.match(r"\s*(0x[0-9a-f]+|\d+) +(\w\w)?: *(>*) *\{(.*)", line)):
            continue
        address, label, depth, text = int(match[1], 0), match[2], len(match[3]), match[4]
        if label == "LB":
            del stack[depth:]
            stack[-1].inner.append(Loop())
            stack.append(stack[-1].inner[-1])
        elif label or not (text.startswith("}") or "sbr.rel" in text):
            # Empty bundles and a loop's closing branch are not marked with their depth.
            del stack[depth + 1 :]
        stack[-1].bundles.append(text)
        stack[-1].slots.update(dict(zip(units, map(int, usage[address].split()), strict=True)))
    return stack[0], dict(zip(units, map(int, sizes.split()), strict=True))


def compile_for(device: jax.Device, dump: Path, function: Callable[..., object], *arguments: object) -> None:
    shutil.rmtree(dump, ignore_errors=True)
    dump.mkdir()
    mesh = jax.sharding.Mesh(np.array([device]), ("chip",))
    placed = partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(mesh, jax.P()))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jax.jit(function).lower(*jax.tree.map(lambda x: placed(x.shape, x.dtype), arguments)).compile()


def tokens_of(heads: int, tokens: int = TOKENS) -> jax.Array:
    return jnp.zeros((tokens, heads, SPEC.head_dim), jnp.bfloat16)


def moves_blocks(loop: Loop) -> bool:
    """Whether it starts or awaits DMAs of a whole block. The listing gives sizes in granules of 32 bytes."""
    granules = PAGING.block_size * SLOT_BYTES // 32
    return any(re.search(rf"dma\.[^;]*\b{granules}\b", bundle) for bundle in loop.bundles)


def count_ours(device: jax.Device, dump: Path, backend: PallasAttention) -> dict[str, Count]:
    metadata = backend.prepare(Ragged.of([0], [1], np.zeros((1, 1), np.int32), 128), TOKENS, SPEC, PAGING)
    q, kv = tokens_of(SPEC.num_heads), tokens_of(SPEC.num_kv_heads)
    attend = partial(backend.attend, params=AttentionParams(), spec=SPEC, paging=PAGING)
    compile_for(device, dump, attend, backend.cache_type(SPEC, PAGING), q, kv, kv, metadata)
    program, capacity = read_schedule(dump, "paged_attention")

    def count(sweep: Loop, tile: Tile) -> Count:
        def trips(loop: Loop) -> int:
            if loop.has("vmatmul"):
                return SPEC.num_kv_heads // tile.heads
            # Other loops serve the ragged ends of a row. Most tiles skip them; each is charged one turn.
            return tile.blocks if moves_blocks(loop) else 1

        (items,) = sweep.with_matmuls()
        (steps,) = items.with_matmuls()
        assert sum(map(moves_blocks, steps.inner)) == 2, "expected a loop that starts DMAs and one that waits"
        assert not any(loop.inner for loop in steps.inner), "the compiler added a loop of unknown length"
        around = items.executed(lambda loop: 0 if loop is steps else trips(loop))["bundles"]
        return Count(tile.queries, tile.blocks * PAGING.block_size, steps.executed(trips), capacity, around)

    tiles, (prefill, decode) = backend.tiles_for(SPEC, PAGING), program.with_matmuls()
    assert tiles.decode is not None
    return {"decode": count(decode, tiles.decode), "prefill": count(prefill, tiles.prefill)}


def count_jax(device: jax.Device, dump: Path, queries: int, blocks: int) -> Count:
    attend = partial(
        ragged_paged_attention,
        sm_scale=SPEC.scale,
        num_queries_per_block=queries,
        num_kv_pages_per_block=blocks,
        vmem_limit_bytes=96 * 2**20,
    )
    pool = (PAGING.num_blocks, PAGING.block_size, 2 * SPEC.num_kv_heads, SPEC.head_dim)
    rows = PAGING.max_rows
    metadata = (np.zeros(shape, np.int32) for shape in (rows, (rows, PAGING.max_blocks_per_row), rows + 1, 1))
    compile_for(
        device, dump, attend, tokens_of(SPEC.num_heads), jax.ShapeDtypeStruct(pool, "bfloat16"), *metadata
    )
    program, capacity = read_schedule(dump, "ragged_paged_attention")
    # Its loops are query tiles, rows, KV tiles; heads and blocks are unrolled in the last.
    (grid,) = program.with_matmuls()
    (sequences,) = grid.with_matmuls()
    (steps,) = sequences.with_matmuls()
    assert not steps.with_matmuls(), "JAX's kernel has a new loop, whose trips must be counted"
    around = sequences.executed(lambda loop: 0)["bundles"]
    return Count(queries, blocks * PAGING.block_size, steps.executed(lambda loop: 1), capacity, around)


def decode_traffic(device_kind: str, lengths: list[int]) -> tuple[float, float]:
    """The bytes of the KV DMAs, then of all DMAs, that one decode step starts, over the KV that it needs."""
    moved: Counter[bool] = Counter()
    make_copy = pltpu.make_async_copy

    def counted_copy(source: jax.Ref, target: jax.Ref, semaphore: jax.Ref) -> mock.Mock:
        copy = make_copy(source, target, semaphore)
        is_kv = len(source.shape) == 4 and jnp.issubdtype(source.dtype, jnp.integer)
        size = int(np.prod(source.shape)) * source.dtype.itemsize

        def start() -> None:
            jax.debug.callback(lambda: moved.update({is_kv: size}))
            copy.start()

        return mock.Mock(start=start, wait=copy.wait)

    backend, rows, width = PallasAttention(True, device_kind), len(lengths), PAGING.max_blocks_per_row
    tables = np.arange(rows * width, dtype=np.int32).reshape(rows, width)
    paging = Paging(rows * width, PAGING.block_size, PAGING.dtype, rows, width)
    ragged = Ragged.of([n - 1 for n in lengths], [1] * rows, tables, paging.block_size)
    pool, kv = backend.cache_type(SPEC, paging), tokens_of(SPEC.num_kv_heads, rows)
    arguments = jnp.zeros(pool.shape, pool.dtype), tokens_of(SPEC.num_heads, rows), kv, kv
    jax.clear_caches()  # the kernel must be traced anew, with this call's counter
    with mock.patch.object(pltpu, "make_async_copy", counted_copy):
        backend.attend(
            *arguments, backend.prepare(ragged, rows, SPEC, paging), AttentionParams(), SPEC, paging
        )
        jax.effects_barrier()
    # Every old token is read once; the new one is read from the step's input and written to the pool.
    needed = (sum(lengths) + rows) * SLOT_BYTES
    assert moved[True] >= needed, "some DMAs went uncounted"
    return moved[True] / needed, moved.total() / needed


def describe(shape: str, kernel: str, count: Count) -> str:
    return (
        f"{shape:8}{kernel:8}{f'{count.queries} x {count.slots}':>12}{count.used['bundles']:9}"
        f"{count.per_kv_token(shape):11.2f}{count.share('MXU', 'MATMUL'):7.0%}"
        f"{count.used['VSTORE:SPILL']:8}{count.used['VLOAD:FILL']:8}{count.around:8}"
    )


def main() -> int:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "dump")
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dump} --xla_jf_dump_llo_text=true"
        device = described_devices("v6e:2x2")[0]
        print(f"Static counts for {device.device_kind}, JAX {jax.__version__}, libtpu {version('libtpu')}")
        print("shape   kernel  queries x KV  bundles  per token    MXU  spills   fills  around")
        for shape, ours in count_ours(device, dump, PallasAttention(device_kind=device.device_kind)).items():
            print(describe(shape, "tpullm", ours), flush=True)
            theirs = [count_jax(device, dump, *tile) for tile in JAX_TILES[shape]]
            print(*(describe(shape, "JAX", count) for count in theirs), sep="\n")
            inner, whole = (
                ours.per_kv_token(shape, context)
                / min(count.per_kv_token(shape, context) for count in theirs)
                for context in (None, 2048)
            )
            print(
                f"{shape}: {inner:.2f}x the bundles of JAX's best (target {BUNDLE_TARGET}); "
                f"{whole:.2f}x with the work around the loop, at 2,048 tokens of context"
            )
            met &= inner <= BUNDLE_TARGET
    for context in (128, 512, 2048):
        # These 16 lengths end at every offset within a strip, all over a block.
        kv, everything = decode_traffic(device.device_kind, [context - 68 + 9 * i for i in range(16)])
        print(f"decode near {context} tokens: {kv:.3f}x the KV bytes needed; {everything:.3f}x with all DMAs")
        met &= kv <= BYTE_TARGET or context < 512
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
