"""The two things that can be trained: an adapter, or a float32 copy of all the weights.

Each holds a tree of `values`, makes a model of such a tree, and gives one to the engine.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import NamedSharding

from tpullm.base.arguments import config_check
from tpullm.dense.forward import DenseStages
from tpullm.dense.trainable import Trainable
from tpullm.engine.engine import Engine
from tpullm.errors import ConfigError
from tpullm.executor.adapters import pairs_to_export
from tpullm.executor.programs import WHOLE
from tpullm.executor.weights import ParamTree, lent_sharding, placed
from tpullm.layers.decoder import Decoder, Ends
from tpullm.layers.linear import Linear
from tpullm.layers.lora import PartFactors

Tree = dict[str, Any]

_DEFAULT_RANK = 16
_NOT_LEARNED = frozenset({"tower", "balance", "k_scale", "v_scale"})
"""The tower is frozen. The others have no gradient, and weight decay would spoil them."""


class Weights(Protocol):
    values: Tree
    stages: DenseStages
    keys_of_ends: Collection[str]
    """Those of `values` that the LM head may depend on."""

    def model(self, values: Tree) -> tuple[Decoder, list[PartFactors]]: ...

    @property
    def frozen_ends(self) -> Ends | None: ...

    def ends(self, values: Tree, frozen: Ends | None) -> tuple[Ends, PartFactors]:
        """Make the ends from the values under `keys_of_ends`, and from `frozen_ends`."""

    def install(self, values: Tree) -> None:
        """Have the engine sample with these values, and keep them. Raise ConfigError if it refuses them."""

    def check_unchanged(self) -> None:
        """Refuse to go on if the engine was given other values behind the trainer's back."""


class AdapterWeights:
    def __init__(
        self, engine: Engine, trainable: Trainable, name: str, rank: int | None, targets: Any, seed: int
    ) -> None:
        """An adapter that the engine already has under this name is trained further."""
        self._engine, self._trainable, self._name = engine, trainable, name
        self.stages = trainable.frozen_stages
        if isinstance(name, str) and name in engine.validator.adapters:
            lora: Tree = pairs_to_export(engine.validator.adapters[name])
            ranks = {pair["B"].shape[-1] for pair in lora.values()}
            if targets is not None or (rank is not None and ranks != {rank}):
                raise ConfigError(
                    f"the engine already has an adapter {name!r}, of rank {max(ranks)}. Leave out rank and "
                    "targets to train it further, or choose another name to start afresh"
                )
        else:
            lora = engine.model.init_lora(_DEFAULT_RANK if rank is None else rank, seed=seed, targets=targets)
        whole, ends = lent_sharding(NamedSharding(trainable.mesh, WHOLE)), trainable.targets.num_layers
        by_label = trainable.targets.by_label
        self.keys_of_ends: Collection[str] = [label for label in lora if by_label[label].part == ends]
        self.install(jax.tree.map(lambda array: placed(array, whole), lora))

    def model(self, values: Tree) -> tuple[Decoder, list[PartFactors]]:
        return self._trainable.frozen_model, self._factors(values)

    @property
    def frozen_ends(self) -> Ends | None:
        return self._trainable.frozen_model.ends

    def ends(self, values: Tree, frozen: Ends | None) -> tuple[Ends, PartFactors]:
        assert frozen is not None
        return frozen, self._factors(values)[-1]

    def install(self, values: Tree) -> None:
        self._engine.add_lora(self._name, values)
        self.values, self._key = values, self._engine.validator.adapters[self._name].key

    def check_unchanged(self) -> None:
        adapter = self._engine.validator.adapters.get(self._name)
        if adapter is not None and adapter.key != self._key:
            raise ConfigError(
                f"the adapter {self._name!r} was replaced since this trainer last set it; make a new Trainer "
                "to go on from the engine's, or call load_state"
            )

    def _factors(self, values: Tree) -> list[PartFactors]:
        targets = self._trainable.targets
        return targets.by_part(targets.match(values, config_check) if values else {})


class AllWeights:
    keys_of_ends: Collection[str] = ("ends",)
    frozen_ends: Ends | None = None

    def __init__(self, engine: Engine, trainable: Trainable) -> None:
        self._engine, self._tree, self.stages = engine, trainable.tree, trainable.stages
        self._ends = ParamTree(trainable.shapes.ends)
        if any(isinstance(node, Linear) and node.form.bits for _, node in nnx.iter_graph(trainable.shapes)):
            raise ConfigError("a quantized model's weights have no gradient; train an adapter, with lora=")
        params = flatten_dict(engine.params)
        self._frozen = {key: array for key, array in params.items() if _NOT_LEARNED.intersection(key)}
        learned = {key: array for key, array in params.items() if key not in self._frozen}
        self.values = unflatten_dict({key: array.astype(jnp.float32) for key, array in learned.items()})
        self._version = engine.core.ledger.weight_version
        # Elsewhere a cast must wait for the gradients of a weight's copies, or would copy to no purpose.
        self._rounds_by_layer = (
            trainable.mesh.size == 1 and trainable.shapes.ends.embedding.rows.dtype == jnp.bfloat16
        )

    def model(self, values: Tree) -> tuple[Decoder, list[PartFactors]]:
        model = self._tree.model(self._params(values))
        return model, [{}] * (len(model.layers) + 1)

    def ends(self, values: Tree, frozen: Ends | None) -> tuple[Ends, PartFactors]:
        return self._ends.model(values["ends"]), {}

    def install(self, values: Tree) -> None:
        self._engine.update_weights(self._params(values))
        self.values, self._version = values, self._engine.core.ledger.weight_version

    def check_unchanged(self) -> None:
        if self._engine.core.ledger.weight_version != self._version:
            raise ConfigError(
                "the engine's weights were updated since this trainer last set them; make a new Trainer to "
                "go on from the engine's, or call load_state"
            )

    def _params(self, values: Tree) -> Tree:
        if self._rounds_by_layer:
            types = self._tree.types["layers"]
            values = values | {
                "layers": {key: _rounded(layer, types[key]) for key, layer in values["layers"].items()}
            }
        return unflatten_dict(flatten_dict(values) | self._frozen)


def _rounded(values: Tree, types: Tree) -> Tree:
    """Cast a layer's arrays in one program. A call for each would take longer than a GPU's layer."""
    arrays, wanted = flatten_dict(values), flatten_dict(types)
    cast = _cast(list(arrays.values()), tuple(wanted[key].dtype for key in arrays))
    return unflatten_dict(dict(zip(arrays, cast, strict=True)))


@partial(jax.jit, static_argnums=1)
def _cast(arrays: list[jax.Array], dtypes: tuple[np.dtype, ...]) -> list[jax.Array]:
    return [array.astype(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
