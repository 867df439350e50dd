"""What a trainer needs of a running engine: its model, with or without a copy of the weights."""

from functools import cached_property
from weakref import WeakKeyDictionary

from tpullm.dense.forward import DenseStages, for_gradients, require_own_attention
from tpullm.executor.executor import JaxExecutor
from tpullm.executor.weights import ParamTree
from tpullm.layers.decoder import Decoder
from tpullm.layers.lora_targets import Targets


class Trainable:
    """Its programs serve every trainer of the engine, and every student that the engine teaches."""

    def __init__(self, executor: JaxExecutor, shapes: Decoder, targets: Targets) -> None:
        self.executor, self.targets = executor, targets
        self.mesh, self.backend = executor.pools.mesh, executor.pools.backend
        require_own_attention(self.backend)
        self.shapes = for_gradients(shapes, self.backend, frozen=False)
        self._frozen = WeakKeyDictionary[Decoder, Decoder]()

    @property
    def frozen_model(self) -> Decoder:
        """The engine's current weights, in the same memory. Gradients pass through them."""
        if (model := self.executor.model) not in self._frozen:
            self._frozen[model] = for_gradients(model, self.backend, frozen=True)
        return self._frozen[model]

    @cached_property
    def frozen_stages(self) -> DenseStages:
        return DenseStages(self.frozen_model, self.mesh)

    @cached_property
    def stages(self) -> DenseStages:
        """For the models that `tree` makes."""
        return DenseStages(self.shapes, self.mesh)

    @cached_property
    def tree(self) -> ParamTree[Decoder]:
        return ParamTree(self.shapes)
