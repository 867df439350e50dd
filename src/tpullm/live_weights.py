"""The weights of a running engine, for those who train them."""

from functools import cached_property

from jax.sharding import Mesh

from tpullm.adapters import Adapter
from tpullm.layers.decoder import Decoder
from tpullm.runtime.executor import JaxExecutor
from tpullm.runtime.weights import Params, ParamTree


class LiveWeights:
    def __init__(self, executor: JaxExecutor, mesh: Mesh) -> None:
        self._executor, self._mesh = executor, mesh

    @property
    def module(self) -> Decoder:
        return self._executor.model

    @property
    def params(self) -> Params:
        return self._tree.params(self.module)

    @cached_property
    def model(self) -> object:
        from tpullm.training.model import Model

        return Model(self.module, self._mesh)

    def conform(self, params: object) -> Params:
        return self._tree.conform(params)

    def install(self, params: Params) -> None:
        self._executor.set_model(self._tree.model(params))

    def read_adapter(self, source: object) -> Adapter:
        assert self._executor.adapters
        return self._executor.adapters.read(source)

    @cached_property
    def _tree(self) -> ParamTree:
        return ParamTree(self.module)
