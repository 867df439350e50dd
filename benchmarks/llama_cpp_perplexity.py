"""llama.cpp's perplexity on the passages of token ids in its input. perplexity.py starts it."""

import json
import os
import sys

import llama_cpp as api
import numpy as np
from drivers import open_in_llama_cpp

folder, quantization = sys.argv[1:]
model, settings = open_in_llama_cpp(folder, quantization), api.llama_context_default_params()
settings.n_threads = settings.n_threads_batch = os.cpu_count()
context, batch = api.llama_init_from_model(model, settings), api.llama_batch_init(settings.n_ctx, 0, 1)
vocab_size, logprobs = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), []
for ids in json.load(sys.stdin):
    api.llama_memory_clear(api.llama_get_memory(context), False)
    batch.n_tokens = len(ids)
    for i, token in enumerate(ids):
        batch.token[i], batch.pos[i], batch.logits[i] = token, i, True
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
    if status := api.llama_decode(context, batch):
        raise RuntimeError(f"llama_decode returned {status}")
    logits = np.ctypeslib.as_array(api.llama_get_logits(context), (len(ids), vocab_size))[:-1].astype(float)
    logprobs += list(logits[np.arange(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(axis=1)))
print(np.exp(-np.mean(logprobs)))
