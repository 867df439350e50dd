"""The weights of a running engine, for those who train, update or save them."""

import os
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float32

from tpullm.base.arguments import config_check
from tpullm.batch.inputs import Adapter
from tpullm.config import Resume
from tpullm.dense.model import Model
from tpullm.dense.trainable import Trainable
from tpullm.errors import CheckpointError, ConfigError
from tpullm.executor.adapters import is_ambiguous_in_peft, pairs_to_export
from tpullm.executor.build import ModelSetup
from tpullm.executor.devices import on_own_mesh
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.head_drafter import BlockDrafter, ChainDrafter
from tpullm.executor.memory import UPDATE, explaining_memory
from tpullm.executor.programs import types_of
from tpullm.executor.weights import Params, ParamTree
from tpullm.layers.decoder import Decoder
from tpullm.layers.heads import DraftHead, MtpHead
from tpullm.layers.loader import with_backend
from tpullm.layers.lora_targets import Targets
from tpullm.weights.config import ModelConfig
from tpullm.weights.merging import merged
from tpullm.weights.names import EMBEDDING, HEAD, ModuleNames
from tpullm.weights.peft import as_peft
from tpullm.weights.saving import CheckpointWriter, export_adapter
from tpullm.weights.updates import NamedUpdate, updated
from tpullm.weights.weight_map import WeightMap


@dataclass(frozen=True)
class CheckedWeights:
    """New weights that are ready to be installed."""

    params: Params
    packed: Decoder
    head: DraftHead | None = None
    unused: Mapping[str, np.ndarray] = field(default_factory=dict)


class Origin(NamedTuple):
    """What the export of an adapter must know of the model that was opened."""

    name: str | None
    config: ModelConfig
    has_head: bool


class _LoadedHead(NamedTuple):
    drafter: BlockDrafter | ChainDrafter
    setup: ModelSetup
    weight_map: WeightMap


class LiveWeights:
    """The executor holds the only lasting copy. If that is packed, `params` are unpacked on request."""

    def __init__(
        self,
        executor: JaxExecutor,
        setup: ModelSetup,
        weight_map: WeightMap,
        writer: CheckpointWriter,
        origin: Origin,
    ) -> None:
        self._executor, self._setup, self._map, self._writer = executor, setup, weight_map, writer
        self._origin = origin
        self._mtp: _LoadedHead | None = None
        self._lent: list[weakref.ref] = []
        """The arrays of the latest `params`. While the user holds them all, they serve again."""

    def attach_head(
        self, drafter: BlockDrafter | ChainDrafter, setup: ModelSetup, weight_map: WeightMap
    ) -> None:
        """An MTP head's tensors are in the model's checkpoint, so an update by name reaches them too."""
        if isinstance(drafter.head, MtpHead):
            self._mtp = _LoadedHead(drafter, setup, weight_map)

    @property
    def params(self) -> Params:
        leaves = [ref() for ref in self._lent]
        if leaves and not any(leaf is None or leaf.is_deleted() for leaf in leaves):
            return jax.tree.unflatten(jax.tree.structure(self._tree.types), leaves)
        with jax.core.eval_context():  # the caller may be a function that is being traced
            params = self._unpacked_params()
        self._lend(params)
        return params

    @property
    def score(self) -> Float32[np.ndarray, "labels hidden"]:
        return np.asarray(self._executor.model.ends.score[...], np.float32)

    @cached_property
    def model(self) -> Model:
        return Model(self._shapes, self._targets, self._setup.mesh, self._setup.backend)

    @property
    def model_on_xla(self) -> Model:
        """It shares no kernel with the engine, and so can judge them."""
        return Model(self._shapes, self._targets, self._setup.mesh, self._setup.backend.unpacked)

    @cached_property
    def trainable(self) -> Trainable:
        return Trainable(self._executor, self._shapes, self._targets)

    @on_own_mesh
    @explaining_memory(UPDATE)
    def conform(self, params: object) -> CheckedWeights:
        if isinstance(params, Mapping) and any("." in str(key) for key in params):
            try:
                return self._conform_by_name(NamedUpdate(params, self._map.stored))
            except CheckpointError as error:
                raise ConfigError(f"update_weights cannot use these tensors: {error}") from None
        if isinstance(params, Mapping) and "tower" in self._tree.types.keys() - params.keys():
            params = {**params, "tower": self.params["tower"]}  # training on text leaves it as it is
        conformed = self._tree.conform(params)
        return CheckedWeights(conformed, with_backend(self._tree.as_loaded(conformed), self._setup.backend))

    def install(self, weights: CheckedWeights) -> None:
        self._lent = []
        self._executor.set_model(weights.packed)
        if self._mtp and weights.head is not None:
            self._mtp.drafter.set_head(weights.head)
        self._writer.unused.replaced.update(weights.unused)
        self._lend(weights.params)

    @on_own_mesh
    def read_adapter(self, source: object) -> Adapter:
        assert self._executor.adapters
        return self._executor.adapters.read(source, self._executor.model, self._targets)

    @on_own_mesh
    def save(self, path: str | os.PathLike[str], resume: Resume, extra: object) -> None:
        self._writer.save(path, self._tensors(), resume, extra)

    @on_own_mesh
    def export(self, path: str | os.PathLike[str], adapter: Adapter | None) -> None:
        if adapter is None:
            return self._writer.export(path, self._tensors())
        pairs = pairs_to_export(adapter)
        # The embedding and the head are adapted separately, so one table can no longer serve as both.
        untied = bool(self._map.tied_table and self._origin.has_head and pairs.keys() & {EMBEDDING, HEAD})
        self._check_can_merge(pairs, untied)
        by_module = {self._targets.by_label[label].module: pair for label, pair in pairs.items()}
        untie_as = ModuleNames.of(self._origin.config) if untied else None
        self._writer.export(path, merged(self._tensors(), self._map, by_module, untie_as), untied=untied)

    def export_adapter(self, path: str | os.PathLike[str], adapter: Adapter) -> None:
        _require_one_host()
        pairs = pairs_to_export(adapter)
        targets = [self._targets.by_label[label] for label in pairs]
        if square := next(filter(is_ambiguous_in_peft, targets), None):
            raise ConfigError(
                f"{square.label!r} is square, and versions of PEFT disagree on which of its sides are "
                "inputs; merge this adapter, with export_safetensors(path, lora=...)"
            )
        parameters = {target.label for target in targets if target.site.group == "experts"}
        config, tensors = as_peft(pairs, parameters, self._origin.config)
        export_adapter(path, {"base_model_name_or_path": self._origin.name, **config}, tensors)

    def _check_can_merge(self, labels: Collection[str], untied: bool) -> None:
        targets = self._targets.by_label
        uses = Counter(target.module for target in targets.values())
        if self._setup.is_quantized:
            reason = "this model is quantized"
        elif shared := [label for label in labels if uses[targets[label].module] > 1]:
            reason = f"{shared[0]!r} shares its matrix with another layer"
        elif HEAD in labels and not self._origin.has_head:
            reason = f"it targets {HEAD!r}, and this model has no LM head"
        elif untied and "tie_word_embeddings" not in self._origin.config.values.asked:
            reason = "it needs the embedding and the head apart, and this model's code always ties them"
        else:
            return
        raise ConfigError(f"the adapter cannot be merged, because {reason}; export_lora writes it alone")

    def _tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Return all that a save holds, one tensor at a time, or refuse before anything is written."""
        if self._setup.is_quantized:
            raise ConfigError(
                "a quantized model cannot be saved, and this one has quantization= or a quantization_config; "
                "save an unquantized engine, and pass quantization when you open the result"
            )
        _require_one_host()
        # The model runs without the unused ones, but transformers and draft heads need them.
        unused = self._writer.unused.read(self._map.unused)
        return chain(self._map.export(self._tree.model(self.params)), unused)

    def _conform_by_name(self, update: NamedUpdate) -> CheckedWeights:
        # A model that is built anew needs none of its old values, so they are not unpacked.
        old = self._tree.model(self.params) if self._map.is_replayable else self._shapes
        model = updated(old, self._map, update, self._setup.model)
        unused = self._writer.unused.conform(update, set(self._map.stored) - self._map.shapes.keys())
        head = self._mtp and _updated_head(self._mtp, update)
        config_check.names(
            "update_weights", sorted(update.untaken), sorted({*self._map.stored, *self._map.shapes}), {}
        )
        weights = self.conform(self.params if model is None else self._tree.params(model))
        return replace(weights, head=head, unused=unused)

    @on_own_mesh
    def _unpacked_params(self) -> Params:
        return self._tree.params(with_backend(self._executor.model, self._setup.backend.unpacked))

    def _lend(self, params: Params) -> None:
        # Making params may take every host, so whether they are made must not depend on one's garbage.
        if not self._setup.mesh.is_multi_process:
            self._lent = [weakref.ref(leaf) for leaf in jax.tree.leaves(params)]

    @cached_property
    def _shapes(self) -> Decoder:
        return with_backend(types_of(self._executor.model), self._setup.backend.unpacked)

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._shapes, self._map)

    @cached_property
    def _tree(self) -> ParamTree[Decoder]:
        return ParamTree(self._shapes)


def _require_one_host() -> None:
    if jax.process_count() > 1:
        raise ConfigError(f"saving works on one host, and this program runs on {jax.process_count()}")


def _updated_head(mtp: _LoadedHead, update: NamedUpdate) -> DraftHead | None:
    """Return the new head, packed, if any of its tensors is given."""
    old = with_backend(mtp.drafter.head, mtp.setup.backend.unpacked)
    if (new := updated(old, mtp.weight_map, update, mtp.setup.model)) is None:
        return None
    tree = ParamTree(old)
    return with_backend(tree.as_loaded(tree.conform(tree.params(new))), mtp.setup.backend)
