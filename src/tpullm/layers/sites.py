"""Finds a model's sites, and puts hooks on them from outside, so that no family has to.

A site is the input or the output of some part of a layer. A hook gets it as transformers has it: whole,
in float32, and in the checkpoint's order, however the layer has fused, reordered and split it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from tpullm.batch.interventions import EMBED, EXPERTS, FINAL_NORM, PAIRWISE, RESID_POST, RESID_PRE, site_name
from tpullm.kernels.operands import Normalization
from tpullm.layers.attention import Attention
from tpullm.layers.context import SiteHooks
from tpullm.layers.decoder import Decoder, Layer, Mixer, NoFeedForward, NoMixer, ParallelLayer
from tpullm.layers.latent import LatentAttention
from tpullm.layers.linear import Linear
from tpullm.layers.mlp import MLP, GatedMLP
from tpullm.layers.moe import ExpertsBeside, LatentExperts, MixtureOfExperts
from tpullm.layers.recurrent import RecurrentMixer
from tpullm.layers.sharding import TENSOR

Local = Shaped[Array, "tokens ..."]
Whole = Shaped[Array, "tokens *shape"]
Path = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class View:
    """Turns what one device holds into a site's value, and back."""

    shape: tuple[int, ...]
    """The shape of one token's value."""
    num_shards: int = 1
    sources: Int[np.ndarray, "columns"] | None = None
    """For each column of all devices, its place in the value, or -1 if it belongs to another site."""
    dtype: type = np.float32

    def through(self, hooks: SiteHooks, kind: str, x: Local) -> Local:
        """Show the site's value to `hooks`, and return `x` as they edited it."""
        value = hooks(kind, self.whole(x))
        return self.local(value, x) if kind in hooks.edits else x

    def whole(self, x: Local) -> Whole:
        columns = x.reshape(len(x), -1)
        if self.num_shards > 1:
            columns = jax.lax.all_gather(columns, TENSOR, axis=1, tiled=True)
        if self.sources is not None:
            places, first = np.unique(self.sources, return_index=True)
            columns = columns[:, first[places >= 0]]
        return columns.reshape(len(x), *self.shape).astype(self.dtype)

    def local(self, whole: Whole, x: Local) -> Local:
        """Return `x` with this value in the site's place."""
        columns, old = whole.reshape(len(x), -1).astype(x.dtype), x.reshape(len(x), -1)
        first = jax.lax.axis_index(TENSOR) * old.shape[1] if self.num_shards > 1 else 0
        if self.sources is None:
            return jax.lax.dynamic_slice_in_dim(columns, first, old.shape[1], axis=1).reshape(x.shape)
        sources = jax.lax.dynamic_slice_in_dim(self.sources, first, old.shape[1])
        return jnp.where(sources >= 0, columns[:, sources], old).reshape(x.shape)


Hook = Callable[[Local], Local]


class _Hooked:
    """Stands in for a part of a layer, and calls a hook somewhere in it."""

    def __init__(self, hook: Hook, inner: Any) -> None:
        self._hook, self._inner = hook, inner

    def __getattr__(self, name: str) -> object:
        return getattr(self._inner, name)


class _AtInput(_Hooked):
    def __call__(self, x: Array, *rest: object, **options: Any) -> Array:
        return self._inner(self._hook(x), *rest, **options)


class _AtOutput(_Hooked):
    def __call__(self, *inputs: object, residual: Array | None = None, **options: Any) -> Array:
        y = self._hook(self._inner(*inputs, **options))
        return y if residual is None else residual + y


class _BeforeActivation(_Hooked):
    """Takes the activation out of a `Linear`'s kernel. Of a gated one, the hook sees the gate."""

    def __call__(
        self, x: Array, *, norm: Normalization | None = None, activation: str | None = None
    ) -> Array:
        linear: Linear = self._inner
        y, is_gated = linear(x, norm=norm), linear.form.gated
        edited = y.at[:, 0].set(self._hook(y[:, 0])) if is_gated else self._hook(y)
        activated = linear.backend.epilogue(edited, None, is_gated, activation, None)
        if not linear.backend.pins_rounding or activation is None:
            return activated
        # The kernel's activation rounds otherwise, and a neighbour's hook must change no bit of a token.
        is_unedited = (edited == y).reshape(len(x), -1).all(axis=1, keepdims=True)
        return jnp.where(is_unedited, linear(x, norm=norm, activation=activation), activated)


class Site(NamedTuple):
    view: View
    path: Path = ()
    """The attributes that lead from the layer to its module. Those that the context computes have none."""
    place: type[_Hooked] = _AtOutput


def sites_inside(layer: Layer, hidden_size: int) -> dict[str, Site]:
    """Find the sites between a layer's input and its output, by kind, in the order that they are computed."""
    stream, sites = View((hidden_size,)), dict[str, Site]()
    if not isinstance(layer.mixer, NoMixer):
        sites |= _input_site("attn_in", layer, ("mixer", "attention"), stream)
        sites |= _mixer_sites(layer.mixer, stream)
    if isinstance(layer.feed_forward, NoFeedForward):
        return sites
    if sites and not isinstance(layer, ParallelLayer):
        sites["resid_mid"] = Site(stream, ("feed_forward",), _AtInput)
    mlp, path = layer.feed_forward.mlp, ("feed_forward", "mlp")
    if not isinstance(mlp, ExpertsBeside):  # whose MLP, router and experts each have a norm of their own
        sites |= _input_site("mlp_in", layer, path, stream)
    sites |= _mlp_sites(mlp, path)
    sites["mlp_out"] = Site(stream, (*path, "down") if type(mlp) in (MLP, GatedMLP) else path)
    return sites


def site_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """Return every site's shape for one token. That of a pairwise site is its heads'."""
    stream = (model.hidden_size,)
    shapes: dict[str, tuple[int, ...]] = {EMBED: stream}
    for index, layer in enumerate(model.layers):
        shapes[site_name(index, RESID_PRE)] = stream
        for kind, site in sites_inside(layer, model.hidden_size).items():
            shapes[site_name(index, kind)] = site.view.shape
        shapes[site_name(index, RESID_POST)] = stream
    return {**shapes, FINAL_NORM: stream}


def hooked(layer: Layer, sites: Mapping[str, Site], hooks: SiteHooks) -> Layer:
    """Return a copy that calls `hooks` at the kinds of site that it has. The other sites stay fused."""
    chosen = [kind for kind, site in sites.items() if kind in hooks and site.path]
    for kind in sorted(chosen, key=lambda kind: -len(sites[kind].path)):  # the innermost modules first
        view, path, place = sites[kind]
        layer = replaced(layer, path, partial(place, partial(view.through, hooks, kind)))
    return layer


def replaced(module: Any, path: Sequence[str], change: Callable[[Any], object]) -> Any:
    """Return a copy, with what `change` makes of the part at `path`."""
    if not path:
        return change(module)
    other = copy(module)
    vars(other)[path[0]] = replaced(getattr(module, path[0]), path[1:], change)
    return other


def _input_site(kind: str, layer: Layer, path: Path, stream: View) -> dict[str, Site]:
    """Find what the norm of a layer's half gives the module at `path`. A user's half may have no norm."""
    if isinstance(layer, ParallelLayer) and layer.shares_norm:  # an edit must not reach the other half
        return {kind: Site(stream, path, _AtInput)}
    half = path[0]
    return {kind: Site(stream, (half, "norm"))} if "norm" in vars(getattr(layer, half)) else {}


def _mixer_sites(mixer: Mixer, stream: View) -> Iterator[tuple[str, Site]]:
    module = mixer if isinstance(mixer, RecurrentMixer) else mixer.attention
    path: Path = ("mixer",) if module is mixer else ("mixer", "attention")
    if not isinstance(out := getattr(module, "out", None), Linear):  # a user's own module
        yield "attn_out", Site(stream, path)
        return
    shards = out.form.in_shards
    if isinstance(module, Attention):
        yield from ((kind, Site(view, (*path, "qkv"))) for kind, view in _projections(module, shards))
    if isinstance(module, LatentAttention):  # whose keys and values are never made
        yield "q", Site(View(module.q.form.weight_type.shape[:-1], shards), (*path, "q"))
    if isinstance(module, RecurrentMixer):
        heads = module.num_heads
    else:
        heads = module.spec.num_heads * shards
        yield from ((kind, Site(View((heads,), shards))) for kind in PAIRWISE)
    yield "z", Site(View((heads, out.form.in_size * shards // heads), shards), (*path, "out"), _AtInput)
    yield "attn_out", Site(stream, (*path, "out"))


def _projections(attention: Attention, shards: int) -> Iterator[tuple[str, View]]:
    """Find q, k and v in the fused projection. The order of their stored rows is the checkpoint's."""
    spec, outputs = attention.spec, attention.qkv.outputs
    count = int(np.prod(attention.qkv.form.weight_type.shape[:-1]))
    rows = np.arange(count) if outputs is None else outputs.rows
    rows = rows.reshape(spec.num_kv_heads * shards, -1, spec.head_dim)
    first = max(0, rows.shape[1] - spec.group - 2)  # any gates come before the queries
    bounds = first + np.array([0, spec.group, spec.group + 1, spec.group + 2])
    for kind, start, stop in zip("qkv", bounds, bounds[1:], strict=False):
        if stop <= rows.shape[1]:
            distinct, places = np.unique(rows[:, start:stop], return_inverse=True)
            sources = np.full(rows.shape, -1, np.int32)
            sources[:, start:stop] = places
            yield kind, View((len(distinct) // spec.head_dim, spec.head_dim), shards, sources.ravel())


def _mlp_sites(mlp: object, path: Path) -> dict[str, Site]:
    if isinstance(mlp, ExpertsBeside):
        return _mlp_sites(mlp.mixture, (*path, "mixture")) | _mlp_sites(mlp.mlp, (*path, "mlp"))
    if isinstance(mlp, LatentExperts):
        return _mlp_sites(mlp.mixture, (*path, "mixture"))
    if isinstance(mlp, (MLP, GatedMLP)):
        form = mlp.down.form
        view = View((form.in_size * form.in_shards,), form.in_shards)
        return {
            "mlp_pre": Site(view, (*path, "up" if isinstance(mlp, MLP) else "gate_up"), _BeforeActivation),
            "mlp_hidden": Site(view, (*path, "down"), _AtInput),
        }
    if isinstance(mlp, MixtureOfExperts):
        return {
            "router_logits": Site(View((mlp.router.count,)), (*path, "router", "scores")),
            EXPERTS: Site(View((mlp.router.top_k,), dtype=np.int16), (*path, "router", "choose")),
        }
    return {}
