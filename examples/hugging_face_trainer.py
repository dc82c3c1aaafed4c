"""Fine-tune a Hugging Face model with the rules' loss. It needs transformers and accelerate.

So that it runs in seconds with no download, the model is tiny and random, and the texts are random
tokens. For real work, use AutoModelForSequenceClassification.from_pretrained and a tokenizer.
"""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import entail_logic as el
from entail_logic.torch import RuleLayer

rules = el.hierarchy([("tennis", "sport"), ("football", "sport")])
layer = RuleLayer(rules, labels=["tennis", "football", "sport"])

# Token 1 in a text means tennis, 2 means football, and 3 another sport.
torch.manual_seed(0)
tokens = torch.randint(1, 12, (600, 4))
truth = torch.stack([(tokens == 1).any(1), (tokens == 2).any(1), (tokens <= 3).any(1)], 1).float()
targets = truth.clone()
targets[::2, :2] = torch.nan  # half the texts are only known to be about sport or not
rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, targets, strict=True)]

model_sizes = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
config = BertConfig(
    vocab_size=12, initializer_range=0.2, id2label=dict(enumerate(layer.labels)), **model_sizes
)


def compute_loss(outputs, labels, num_items_in_batch=None):
    """Trainer leaves it to this function to allow for gradient accumulation."""
    return layer.loss(outputs.logits, labels) / arguments.gradient_accumulation_steps


arguments = TrainingArguments(
    "tagger",
    learning_rate=0.003,
    per_device_train_batch_size=32,
    num_train_epochs=10,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
model = BertForSequenceClassification(config)
trainer = Trainer(model, arguments, train_dataset=rows[:500], compute_loss_func=compute_loss)
trainer.train()

logits = torch.from_numpy(trainer.predict(rows[500:]).predictions)
is_correct = (layer.most_probable(logits) == truth[500:]).all(dim=1)
print(f"All labels right in {is_correct.float().mean():.0%} of new texts")
