"""From a Hugging Face model's zero-shot scores for texts to tags that obey a taxonomy.

It needs torch and transformers, and downloads all-MiniLM-L6-v2 (90 MB). A language model wrote
these support tickets and their tags, so they are model-labelled: they show the steps, and the
figures are no measurement. docs/accuracy.md has those.
"""

import pandas as pd
import torch
from sklearn.metrics import f1_score
from transformers import AutoModel, AutoTokenizer

import entail_logic as el

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)


@torch.no_grad()
def embed_texts(texts):
    tokens = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
    token_sums = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(dim=1)
    return torch.nn.functional.normalize(token_sums)


tickets = pd.read_csv("examples/data/tickets.csv")
Y = tickets.tags.str.get_dummies(";")
parents = {"refund": "billing", "invoice": "billing", "password": "account"}
parents |= {"closing an account": "account", "late parcel": "delivery", "damage": "delivery"}
taxonomy = el.hierarchy(list(parents.items()))

# A score is how near a text is to the tag's name. Any model's probabilities would do.
similarity = embed_texts(tickets.text) @ embed_texts(Y.columns).T
P = pd.DataFrame(torch.sigmoid(20 * similarity - 7).numpy(), columns=Y.columns)

# Fit on two thirds of the tickets, and tag the others.
is_new = tickets.index % 3 == 2
corrector = el.Corrector(taxonomy).fit(P[~is_new], Y[~is_new])
before, after = P[is_new] > 0.5, corrector.predict(P[is_new]).astype(bool)

for row in before.index[(before != after).any(axis=1)][:5]:
    raw, corrected = (list(Y.columns[tags.loc[row]]) for tags in (before, after))
    print(f"{tickets.text[row]}\n    {raw} -> {corrected}")
for name, tags in {"scores above 0.5": before, "corrected": after}.items():
    orphan_count = sum((tags[child] & ~tags[parent]).sum() for child, parent in parents.items())
    score = f1_score(Y[is_new], tags, average="micro")
    print(f"{name}: micro F1 {score:.2f}, and {orphan_count} tags without their parent")
