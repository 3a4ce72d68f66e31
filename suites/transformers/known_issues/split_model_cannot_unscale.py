"""A model that `from_pretrained` has split cannot train in fp16, as the loss scaler raises (transformers 5.27).

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 split_model_cannot_unscale.py FOLDER

The split layers have DTensors, and the norms and the embedding plain tensors. The scaler unscales them in one call.
"""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

folder = f"{sys.argv[1]}/{os.environ['RANK']}"
torch.manual_seed(0)
sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained(folder)
model = LlamaForCausalLM.from_pretrained(folder, tp_plan="auto")
scaler, tokens = torch.amp.GradScaler(model.device.type), torch.arange(4, device=model.device)[None]
scaler.scale(model(tokens, labels=tokens).loss).backward()
scaler.step(torch.optim.SGD(model.parameters()))
