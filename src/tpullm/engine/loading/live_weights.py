"""The weights of a running engine, for those who train them."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from tpullm.base.arguments import config_check
from tpullm.batch.adapters import Adapter
from tpullm.errors import CheckpointError, ConfigError
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.head_drafter import BlockDrafter, ChainDrafter
from tpullm.executor.weights import Params, ParamTree, types_of
from tpullm.layers.decoder import Decoder
from tpullm.layers.heads import DraftHead, MtpHead
from tpullm.layers.kernel_user import with_kernels
from tpullm.training.given import GivenTensors, is_by_name
from tpullm.training.named import names_read_by, reloaded
from tpullm.training.unused import UnusedTensors


@dataclass(frozen=True)
class Update:
    """New weights that have been checked, and are ready to be installed."""

    params: Params
    packed: Decoder
    head: DraftHead | None = None
    unused: Mapping[str, np.ndarray] = field(default_factory=dict)


class LiveWeights:
    """The executor holds the only lasting copy. If that is packed, `params` are unpacked on request."""

    def __init__(
        self, executor: JaxExecutor, setup: ModelSetup, names: Collection[str], unused: UnusedTensors
    ) -> None:
        """`names` are those of the checkpoint's tensors."""
        self._names, self._unused = names, unused
        self._executor, self._blueprint, self._kernels = executor, setup, setup.kernels
        self._mtp: _MtpWeights | None = None
        self._lent: list[weakref.ref] = []
        """The arrays of the latest `params`. While the user holds them all, they serve again."""

    def attach_head(self, drafter: BlockDrafter | ChainDrafter, setup: ModelSetup) -> None:
        """An MTP head's tensors are in the model's checkpoint, so an update by name reaches them too."""
        if isinstance(drafter.head, MtpHead):
            self._mtp = _MtpWeights(drafter, setup, self._names)

    @property
    @on_own_mesh
    def module(self) -> Decoder:
        return self._tree.model(self.params)

    @property
    def params(self) -> Params:
        leaves = [ref() for ref in self._lent]
        if leaves and not any(leaf is None or leaf.is_deleted() for leaf in leaves):
            return jax.tree.unflatten(jax.tree.structure(self._tree.types), leaves)
        with jax.core.eval_context():  # the caller may be a function that is being traced
            params = self._unpacked()
        self._lend(params)
        return params

    @property
    def score(self) -> Float32[np.ndarray, "labels hidden"]:
        return np.asarray(self._executor.model.ends.score[...], np.float32)

    @cached_property
    def model(self) -> object:
        from tpullm.training.model import Model

        return Model(self._shapes, self._blueprint.mesh, self._blueprint.backend)

    @on_own_mesh
    def conform(self, params: Any) -> Update:
        if is_by_name(params):
            try:
                return self._by_name(GivenTensors(params, self._names))
            except CheckpointError as error:
                raise ConfigError(f"update_weights cannot use these tensors: {error}") from None
        if isinstance(params, Mapping) and "tower" in self._tree.types.keys() - params.keys():
            params = {**params, "tower": self.params["tower"]}  # training on text leaves it as it is
        return Update(*self._conformed(params))

    def install(self, update: Update) -> None:
        self._lent = []
        self._executor.set_model(update.packed)
        if self._mtp and update.head is not None:
            self._mtp.drafter.set_head(update.head)
        self._unused.install(update.unused)
        self._lend(update.params)

    @on_own_mesh
    def read_adapter(self, source: object) -> Adapter:
        assert self._executor.adapters
        return self._executor.adapters.read(source, self._executor.model)

    @on_own_mesh
    def _unpacked(self) -> Params:
        return self._tree.params(with_kernels(self._executor.model, self._kernels.differentiable))

    def _conformed(self, params: object) -> tuple[Params, Decoder]:
        """Return the params as they are lent, and the model that the executor runs."""
        conformed = self._tree.conform(params)
        return conformed, with_kernels(self._tree.as_loaded(conformed), self._kernels)

    def _by_name(self, given: GivenTensors) -> Update:
        quantized = self._blueprint.is_quantized
        old = self._shapes if quantized else self.module
        model, used = reloaded(self._blueprint.model, old, given, quantized)
        unused = self._unused.conform(given, [name for name in self._names if name not in used])
        drafting = self._mtp.names if self._mtp else set()
        if unknown := given.untaken - set(map(given.find, drafting)):
            config_check.names("update_weights", sorted(unknown), sorted({*self._names, *used}), {})
        head = self._mtp.conform(given) if self._mtp else None
        return Update(*self._conformed(self._tree.params(model)), head, unused)

    def _lend(self, params: Params) -> None:
        # Making params may take every host, so whether they are made must not depend on one's garbage.
        if not self._blueprint.mesh.is_multi_process:
            self._lent = [weakref.ref(leaf) for leaf in jax.tree.leaves(params)]

    @cached_property
    def _shapes(self) -> Decoder:
        return with_kernels(types_of(self._executor.model), self._kernels.differentiable)

    @cached_property
    def _tree(self) -> ParamTree[Decoder]:
        return ParamTree(self._shapes)


class _MtpWeights:
    """The weights of the MTP head that an engine drafts with."""

    def __init__(
        self, drafter: BlockDrafter | ChainDrafter, setup: ModelSetup, stored: Collection[str]
    ) -> None:
        self.drafter, self._blueprint = drafter, setup
        self.names = names_read_by(setup.model, stored)

    def conform(self, given: GivenTensors) -> DraftHead | None:
        """Return the new head, packed, if any of its tensors is given."""
        if not any(map(given.find, self.names)):
            return None
        setup = self._blueprint
        old = with_kernels(self.drafter.head, setup.kernels.differentiable)
        new, _ = reloaded(setup.model, old, given, setup.is_quantized)
        tree = ParamTree(old)
        return with_kernels(tree.as_loaded(tree.conform(tree.params(new))), setup.kernels)
