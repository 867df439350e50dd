"""Checks this machine's kernels on its own device, against NumPy. Run it from a checkout.

On a TPU that includes all of `kernels="pallas"`, which is then compiled. Elsewhere, add --interpret.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax

sys.path.insert(0, str(Path(__file__).parents[1]))  # the cases are the tests' own

from tests.kernels import recurrent_cases
from tests.kernels.cpu.cases import BFLOAT16, FLOAT32, KINDS, MatrixCase
from tests.kernels.product_cases import check_low_rank, check_matmul, check_sharded_choice
from tpullm.kernels.contract import AttentionSpec
from tpullm.kernels.operands import DeltaSpec
from tpullm.kernels.selector import choose_backend
from tpullm.testing.attention import AttentionCase, RaggedRow, check_attention_case

SPECS = [
    AttentionSpec(32, 8, 128, 128**-0.5),
    AttentionSpec(9, 3, 64, 0.125),
    AttentionSpec(8, 1, 64, 0.125, window=128, soft_cap=30.0),
]
STEP = (
    RaggedRow(600, 1),
    RaggedRow(300, 5, shared_blocks=2),
    RaggedRow(0, 3, poisoned=True),
    RaggedRow(250, 300),
)
Checks = Iterator[tuple[str, Callable[[], None]]]


def usual_checks(device: jax.Device) -> Checks:
    backend = choose_backend("auto", "auto", device).attention
    for spec, (dtype, fp8) in itertools.product(
        SPECS, [("bfloat16", False), ("bfloat16", True), ("float32", False)]
    ):
        case = AttentionCase(spec, (STEP,), 128, dtype, fp8, sinks=spec.window is not None)
        yield (
            f"{type(backend).__name__}, {spec}, {dtype}{', fp8 KV' * fp8}",
            partial(check_attention_case, backend, case),
        )
    if (count := jax.local_device_count()) > 1:
        yield f"tokens chosen on {count} shards", partial(check_sharded_choice, count, 5003, 4900)


def pallas_checks(device: jax.Device) -> Checks:
    backend = choose_backend("pallas", "auto", device)
    for kind in KINDS:
        # gpt-oss's sizes fill no whole registers. The others are those of block FP8 and AWQ.
        groups = (90, 32) if kind in ("mxfp4", "int4", "float") else (16, 128)
        cases = [(BFLOAT16, 4, [3, 0, 300, 1])]
        cases += [] if kind == "float" else [(BFLOAT16, 0, [16]), (BFLOAT16, 0, [600]), (FLOAT32, 0, [5])]
        for dtype, experts, counts in cases:
            case = MatrixCase(kind, 2880, *groups, dtype, experts, bias=True)
            what = "experts" if experts else "matmul"
            yield f"{kind} {what}, {dtype}, rows {counts}", partial(check_matmul, backend, case, counts)
    yield "adapters", partial(check_low_rank, backend, [2, -1, 0, 2] * 40, 2048, 9000)
    yield "experts' adapters", partial(check_low_rank, backend, [1, 3, -1, 1], 2048, 768, [1, 0, 3])
    rows = [(70, 70, False), (1, 1, True), (131, 65, True)]
    yield (
        "delta rule",
        partial(recurrent_cases.check, backend, DeltaSpec(2, 2, 128, 128, 4, 1e-6), rows),
    )


if __name__ == "__main__":
    device, failures = jax.local_devices()[0], []
    with_pallas = device.platform == "tpu" or "--interpret" in sys.argv
    for name, check in itertools.chain(usual_checks(device), pallas_checks(device) if with_pallas else ()):
        try:
            check()
            print(f"right on {device.device_kind}: {name}", flush=True)
        except Exception:  # one kernel that does not compile must not hide the others
            traceback.print_exc()
            failures.append(name)
    sys.exit(f"WRONG, or not compiled, on {device.device_kind}: {'; '.join(failures)}" if failures else 0)
