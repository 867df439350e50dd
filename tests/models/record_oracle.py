"""Writes a tiny checkpoint of each family, with transformers' logprobs.

    python -m tests.models.record_oracle DIR

With them, an environment that has no PyTorch is compared with transformers too.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.models import tiny

for family in tiny.FAMILIES:
    folder = tiny.save(Path(sys.argv[1]) / family, family)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=35)
    with torch.no_grad():
        logprobs = model(torch.tensor(ids[None]), use_cache=False).logits[0].log_softmax(-1)
    np.savez(folder / "oracle.npz", ids=ids, logprobs=logprobs.numpy())
