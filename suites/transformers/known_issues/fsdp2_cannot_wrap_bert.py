"""Accelerate cannot put FSDP 2 around a BERT classifier, with the Trainer's default policy or with one by size.

    python fsdp2_cannot_wrap_bert.py

By default it wraps BertEmbeddings, which the model lists, and then again the word embeddings inside it. By size it
also picks the ModuleList of layers. Naming only BertLayer in `transformer_layer_cls_to_wrap` avoids both.
The Trainer starts FSDP only on accelerators, so this calls the function that it would reach, on one CPU rank.
"""

from types import SimpleNamespace

import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import FullyShardedDataParallelPlugin, fsdp2_prepare_model
from transformers import BertConfig, BertForSequenceClassification

PartialState(cpu=True)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
POLICIES: dict[str, dict[str, object]] = {
    "by class": {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "transformer_cls_names_to_wrap": ["BertLayer"]},
    "by default": {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP"},
    "by size": {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 400},
}
failed = False
for name, policy in POLICIES.items():
    config = BertConfig(vocab_size=20, hidden_size=8, intermediate_size=8, num_attention_heads=1, num_hidden_layers=2)
    state = SimpleNamespace(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2, **policy))
    accelerator = SimpleNamespace(state=state, device="cpu", mixed_precision="no", is_main_process=True)
    try:
        fsdp2_prepare_model(accelerator, BertForSequenceClassification(config))
        print(f"{name}: wrapped")
    except (TypeError, ValueError, AssertionError) as error:
        failed = True
        print(f"{name}: {type(error).__name__}: {str(error).splitlines()[0]}")
dist.destroy_process_group()
raise SystemExit(failed)
