"""Launches a gated delta net: what each token can do alone, and then the rule, which takes them in turn."""

from tpullm.batch.inputs import round_up
from tpullm.kernels.cuda.launch import WARP, Launcher, floats
from tpullm.kernels.states import DeltaParams, DeltaSpec, Mixed, Projected, Rates, RecurrentState, StateTable

_THREADS, _COLUMNS, _LANES = 64, WARP, 4
"""A thread block takes this many columns of a state, and this many lanes share a column's keys."""
_TOKEN_TILE = 16


def delta_net(
    launch: Launcher,
    state: RecurrentState,
    projected: Projected,
    rates: Rates,
    table: StateTable,
    params: DeltaParams,
    spec: DeltaSpec,
) -> tuple[Mixed, RecurrentState]:
    """Return the outputs before their gated norm, and the new state."""
    tokens, column_tiles = len(projected), -(-spec.value_dim // _COLUMNS)
    # The floats in csrc/recurrent.h's structs.
    query_and_key, values = 2 * round_up(spec.key_dim, 4 * _LANES), _COLUMNS + 4
    input_size = query_and_key + spec.group * column_tiles * values
    sizes = {name.upper(): size for name, size in vars(spec).items() if name != "eps"}
    sizes |= {"COLUMNS": _COLUMNS, "LANES": _LANES, "INPUT_SIZE": input_size}
    learned = {name: getattr(params, name) for name in ("conv_weight", "log_rate", "rate_bias")}
    (inputs,) = launch(
        "convolve",
        {"conv_state": state.conv_state, "projected": projected, "rates": rates, "table": table, **learned},
        {"inputs": floats(tokens, spec.key_heads, input_size)},
        sizes | {"ROWS": len(table)},
        grid=[tokens * spec.key_heads],
        threads=WARP * (2 + min(spec.group, 6)),
    )
    stages = 2 if launch.card.has_async_copies else 1
    out, *new_state = launch(
        "delta_net",
        {**state._asdict(), "projected": projected, "inputs": inputs, "table": table},
        {
            "out": floats(tokens, spec.key_heads, spec.group, spec.value_dim),
            **{f"new_{name}": floats(*array.shape) for name, array in state._asdict().items()},
        },
        sizes | {"TOKEN_TILE": _TOKEN_TILE, "STAGES": stages},
        grid=[len(table) * spec.key_heads * spec.group * column_tiles],
        threads=_THREADS,
        shared_bytes=stages * _TOKEN_TILE * 4 * (query_and_key + values),
    )
    return out, RecurrentState(*new_state)
