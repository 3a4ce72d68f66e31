"""A tiny BERT classifier, or a tiny Llama with LoRA, under transformers' Trainer."""

import sys

import torch
import transformers

kind = sys.argv.pop(1)
(args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(args.seed)
sizes = {"vocab_size": 61, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
rows = [torch.randint(1, 61, (int(length),)) for length in torch.randint(4, 16, (256,))]
if kind == "bert":
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
else:
    import peft

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))


def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in batch], batch_first=True)
    labels = ids[:, 0] % 2 if kind == "bert" else ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}


data = [{"input_ids": row} for row in rows]
transformers.Trainer(model=model, args=args, train_dataset=data, data_collator=collate).train()
