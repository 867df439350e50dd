"""Lowering for a TPU, which needs neither the chip nor its compiler."""

import jax

from tpullm.bench import cost_model
from tpullm.bench.cost_model import CHIPS


def abstract_mesh(tpu, size):
    return cost_model.abstract_mesh(CHIPS[tpu.partition(":")[0]], size)


def lowered_for_tpu(function, arguments):
    """The module's text. Unlike a plain lowering, an export refuses a custom call that a TPU lacks."""
    return jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()
