"""The context through which a layer reaches its paged KV or its recurrent state."""

from collections.abc import Mapping
from dataclasses import dataclass

from tpullm.executor.paged import LayerCache, Metadata, Pools
from tpullm.kernels.contract import AttentionParams, AttentionSpec, Paging
from tpullm.kernels.operands import DeltaOutputs, DeltaParams, DeltaSpec, Projected, Rates
from tpullm.layers.context import Context, KeysValues, LayerEmbedding, Values
from tpullm.layers.rope import Heads, Positional, Rotation


@dataclass
class PagedContext(Context):
    """One layer's context, inside a program. `attend` and `recur` replace `cache` with the updated one."""

    pools: Pools
    paging: Paging
    cache: LayerCache
    metadata: Metadata
    rotations: Mapping[Positional, Rotation]
    per_layer_embedding: LayerEmbedding | None = None
    shared_kv: KeysValues | None = None

    def rotation(self, rope: Positional) -> Rotation:
        return self.rotations[rope]

    def attend(self, cache: AttentionSpec, q: Heads, k: Heads, v: Values, params: AttentionParams) -> Values:
        attend = self.pools.backend.attention.attend
        out, self.cache = attend(self.cache, q, k, v, self.metadata, params, cache, self.paging)
        self.shared_kv = k, v
        return out

    def recur(
        self, cache: DeltaSpec, projected: Projected, rates: Rates, params: DeltaParams
    ) -> DeltaOutputs:
        (table,) = self.metadata
        out, self.cache = self.pools.backend.delta_net(self.cache, projected, rates, table, params, cache)
        return out
