"""The Trainer multiplies a BERT classifier's loss and gradient by the ranks, and by the accumulated micro-batches.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 classifier_loss_is_multiplied.py

The model's `forward` takes `**kwargs`, so the Trainer assumes that it divides by `num_items_in_batch`. It takes a mean.
Setting `model.accepts_loss_kwargs = False` before making the Trainer avoids it.
"""

import copy
import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
batch = {"input_ids": torch.randint(20, (8, 5)), "labels": torch.randint(2, (8,))}
plain = copy.deepcopy(model)
loss = plain(**batch).loss
loss.backward()

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, use_cpu=True, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0, save_strategy="no"
    )
    args.per_device_train_batch_size = 8 // args.world_size
    samples = [{name: values[index] for name, values in batch.items()} for index in range(8)]
    logged = Trainer(model=model, args=args, train_dataset=samples).train().training_loss

update = (plain.classifier.weight - model.classifier.weight).norm() / plain.classifier.weight.grad.norm()
print(f"the loss is {logged / loss.item():.2f} times a plain step's, and the update {update:.2f} times")
raise SystemExit(abs(update.item() - 1) > 0.01)
