"""Fine-tune a Hugging Face transformer, and write a submission. Kill it and run it again: it goes on where it was.

The texts stay in their file, and the workers tokenise them. It needs `pip install transformers`, downloads a model of
90 MB, and makes up its own reviews. The test reviews are in other words, which only a pretrained model can know.
"""

import numpy as np
import pandas as pd
import torch
from fastai.basics import CategoryBlock, ColReader, DataBlock, Learner, TransformBlock, accuracy, params, set_seed
from torch import nn
from transformers import AutoModel, AutoTokenizer

from fastai_memsafe import PeriodicSaveCallback, SafeFoldSplitter, SharedFrame, safe_dataloaders, write_preds

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"


def made_up_reviews(count, food, travel):
    chance = np.random.default_rng(0)
    topics = chance.choice(["food", "travel"], count)
    things = np.where(topics == "food", chance.choice(food, count), chance.choice(travel, count))
    verdicts = chance.choice(["was great", "was too dear", "was not what we had hoped for"], count)
    return pd.DataFrame({"id": range(count), "text": "The " + pd.Series(things) + " " + verdicts, "topic": topics})


def token_ids(row):
    return torch.tensor(tokenizer(row.text, truncation=True, max_length=128)["input_ids"])


def pad(samples):
    """Pads only to the batch's longest text. A test sample has no label."""
    texts = nn.utils.rnn.pad_sequence([ids for ids, *_ in samples], True, tokenizer.pad_token_id)
    return [(ids, *label) for ids, (_, *label) in zip(texts, samples, strict=True)]


class Classifier(nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.body = AutoModel.from_pretrained(CHECKPOINT)
        self.head = nn.Linear(self.body.config.hidden_size, n_classes)

    def forward(self, ids):
        mask = ids != tokenizer.pad_token_id
        states = self.body(ids, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))  # The mean of the real tokens


made_up_reviews(50, ["soup", "pizza", "salad", "cake"], ["flight", "train", "hotel", "taxi"]).to_csv(
    "train.csv", index=False
)
made_up_reviews(8, ["pasta", "sandwich"], ["bus", "airport"]).drop(columns="topic").to_csv("test.csv", index=False)

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
dblock = DataBlock(
    (TransformBlock(dls_kwargs={"before_batch": pad}), CategoryBlock),
    get_x=token_ids,
    get_y=ColReader("topic"),
    splitter=SafeFoldSplitter(0, stratify="topic"),
)
dls = safe_dataloaders(dblock, SharedFrame.from_files("train.csv"), bs=8, num_workers=1)

model = Classifier(dls.c)
learn = Learner(dls, model, metrics=accuracy, splitter=lambda model: [params(model.body), params(model.head)])
for part in [model.body.embeddings, model.body.encoder.layer[:-2]]:
    part.requires_grad_(False)  # Frozen weights are saved once, not in every checkpoint.
learn.fit_one_cycle(1, [5e-5, 3e-2], wd=0.01, cbs=PeriodicSaveCallback(fname="transformer", resume=True))

write_preds(learn, dls.test_dl(SharedFrame.from_files("test.csv")), "submission.csv", top_k=1, id_col="id")
print(pd.read_csv("submission.csv").head())
