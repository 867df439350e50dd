"""The weights of a running engine, for those who train them."""

import weakref
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from tpullm.boundary.adapters import Adapter
from tpullm.layers.decoder import Decoder
from tpullm.layers.kernel_user import with_kernels
from tpullm.runtime.build import Blueprint
from tpullm.runtime.executor import JaxExecutor
from tpullm.runtime.platform import on_own_mesh
from tpullm.runtime.weights import Params, ParamTree, types_of
from tpullm.training.named import is_by_name, reloaded


class LiveWeights:
    """The executor holds the only lasting copy. If that is packed, `params` are unpacked on request."""

    def __init__(self, executor: JaxExecutor, blueprint: Blueprint, names: Collection[str] = ()) -> None:
        """`names` are those of the checkpoint's tensors."""
        self._names = names
        self._executor, self._blueprint, self._kernels = executor, blueprint, blueprint.kernels
        self._lent: list[weakref.ref] = []
        """The arrays that were last unpacked. While the user holds them all, they serve again."""

    @property
    def module(self) -> Decoder:
        leaves = [ref() for ref in self._lent]
        if leaves and not any(leaf is None or leaf.is_deleted() for leaf in leaves):
            return jax.tree.unflatten(jax.tree.structure(self._shapes), leaves)
        module = with_kernels(self._executor.model, self._kernels.differentiable)
        self._lent = [weakref.ref(leaf) for leaf in jax.tree.leaves(module)]
        return module

    @property
    def params(self) -> Params:
        return self._tree.params(self.module)

    @property
    def score(self) -> Float32[np.ndarray, "labels hidden"]:
        return np.asarray(self._executor.model.ends.score[...], np.float32)

    @cached_property
    def model(self) -> object:
        from tpullm.training.model import Model

        return Model(self._shapes, self._blueprint.mesh, self._blueprint.backend)

    @on_own_mesh
    def conform(self, params: Any) -> tuple[Decoder, Decoder]:
        """The new model, as it was given and packed."""
        if is_by_name(params):
            build, quantized = self._blueprint.model, self._blueprint.is_quantized
            old = self._shapes if quantized else self.module
            params = self._tree.params(reloaded(build, self._names, old, params, quantized))
        elif isinstance(params, Mapping) and "tower" in self._tree.types.keys() - params.keys():
            params = {**params, "tower": self.params["tower"]}  # training on text leaves it as it is
        module = self._tree.model(self._tree.conform(params))
        return module, with_kernels(module, self._kernels)

    def install(self, params: tuple[Decoder, Decoder]) -> None:
        module, packed = params
        self._executor.set_model(packed)
        self._lent = [weakref.ref(leaf) for leaf in jax.tree.leaves(module)]

    @on_own_mesh
    def read_adapter(self, source: object) -> Adapter:
        assert self._executor.adapters
        return self._executor.adapters.read(source, self._executor.model)

    @cached_property
    def _shapes(self) -> Decoder:
        return with_kernels(types_of(self._executor.model), self._kernels.differentiable)

    @cached_property
    def _tree(self) -> ParamTree:
        return ParamTree(self._shapes)
