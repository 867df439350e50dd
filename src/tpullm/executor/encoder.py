"""Runs a model's vision tower, a picture or a tile at a time."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache

import jax
import numpy as np
from jax.stages import Wrapped

from tpullm.batch.inputs import padded
from tpullm.batch.media import Features, Pixels
from tpullm.executor.programs import WHOLE, Compiler, Leaves, Program, described, on_host
from tpullm.layers.decoder import VisionDecoder
from tpullm.layers.vision import Grid, Patches

_SMALLEST = 64


class Encoder:
    """Like blocks share one program, so a size of picture costs the same to compile at any depth."""

    def __init__(self, model: VisionDecoder, compiler: Compiler, max_tokens: int) -> None:
        self._compiler = compiler
        self._program: Callable[..., Wrapped] = cache(compiler.jit)
        self._patching, self._sources = model.tower.patching, model.tower.sources
        self.sizes = [self._patching.tile_tokens] if self._patching.side else _sizes(max_tokens)
        """The sizes that an input's tokens are padded to."""
        self.set_model(model)

    def set_model(self, model: VisionDecoder) -> None:
        tower = model.tower
        self._stem = self._part(tower.stem, 2)
        self._blocks = [self._part(block, 2) for block in tower.blocks]
        self._windowed = {self._blocks[i][0] for i, block in enumerate(tower.blocks) if block.windowed}
        self._mergers = [self._part(merger, 1) for merger in tower.mergers]

    def encode(self, pixels: Pixels) -> Features:
        patches, grid = self._patching.cut(pixels)
        patches_per_token = self._patching.merge**2
        num_tokens = len(patches) // patches_per_token
        size = self.sizes[bisect_left(self.sizes, num_tokens)]
        levels = self._run(padded(patches, size * patches_per_token).astype(np.uint8, copy=False), grid)
        return np.stack([level[:num_tokens] for level in on_host(levels)])

    def warmup(self) -> None:
        for size in self.sizes:
            # With a picture of one token, attention skips the padding.
            jax.block_until_ready(self._run(*self._blank(size)))

    def largest_programs(self) -> Iterator[Program]:
        """List its programs at the largest size. The weights may be shapes alone."""
        size, mesh, (stem, leaves) = self.sizes[-1], self._compiler.mesh, self._stem
        first = Program(f"vision_stem[{size}]", stem, (leaves, *described(self._blank(size), mesh)))
        yield first
        x, block_inputs = first.results(mesh)
        for block, leaves in dict(self._blocks).items():
            name = "vision_windowed_block" if block in self._windowed else "vision_block"
            yield Program(f"{name}[{size}]", block, (leaves, x, block_inputs))
        for index, (merger, leaves) in enumerate(dict(self._mergers).items()):
            name = "vision_deepstack" if index else "vision_merger"
            yield Program(f"{name}[{size}]", merger, (leaves, x))

    def _part(self, module: Callable, num_inputs: int) -> tuple[Wrapped, Leaves]:
        stage = self._compiler.stage("vision", operator.call, module, [WHOLE] * num_inputs)
        return self._program(stage), jax.tree.leaves(module)

    def _blank(self, size: int) -> tuple[Patches, Grid]:
        patching = self._patching
        patches = np.zeros((size * patching.merge**2, patching.values), np.uint8)
        return patches, np.full(2, patching.side or patching.merge, np.int32)

    def _run(self, patches: Patches, grid: Grid) -> list[jax.Array]:
        stem, leaves = self._stem
        x, block_inputs = stem(leaves, patches, grid)
        levels = {}
        for index, (block, leaves) in enumerate(self._blocks):
            x = block(leaves, x, block_inputs)
            for level, (merger, merger_leaves) in enumerate(self._mergers):
                if self._sources[level] == index:
                    levels[level] = merger(merger_leaves, x)
        return [levels[level] for level in sorted(levels)]


def _sizes(max_tokens: int) -> list[int]:
    """Return powers of two and, from 256 on, the points halfway between them."""
    sizes, power = [], _SMALLEST
    while power < max_tokens:
        sizes += [power] if power < 256 else [power, power * 3 // 2]
        power *= 2
    return [size for size in sizes if size < max_tokens] + [max_tokens]
