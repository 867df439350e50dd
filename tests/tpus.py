"""Lowering for a TPU, which needs neither the chip nor its compiler."""

import jax

from tpullm.bench.chips import KINDS
from tpullm.tools.compile import topology


def abstract_mesh(tpu, size):
    return topology.abstract_mesh(KINDS[tpu.partition(":")[0]], size)


def lowered_for_tpu(function, arguments):
    """The module's text. Unlike a plain lowering, an export refuses a custom call that a TPU lacks."""
    return jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()
