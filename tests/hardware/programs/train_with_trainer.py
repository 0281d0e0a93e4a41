"""Trains a randomly initialised Llama with Hugging Face's Trainer."""

import argparse
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=512)
parser.add_argument("--layers", type=int, default=4)
options = parser.parse_args()

set_seed(0)
config = LlamaConfig(
    vocab_size=1024,
    hidden_size=options.width,
    intermediate_size=2 * options.width,
    num_hidden_layers=options.layers,
    num_attention_heads=4,
)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (32, 64))]
with tempfile.TemporaryDirectory() as output_directory:
    arguments = TrainingArguments(
        output_directory,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        bf16=torch.cuda.is_available(),
        eval_strategy="epoch",
        logging_steps=2,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = LlamaForCausalLM(config)
    Trainer(model, arguments, train_dataset=samples, eval_dataset=samples[:8]).train()
