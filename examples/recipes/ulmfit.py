"""ULMFiT: train a language model on some texts, then a classifier on top of its encoder.

Kill it at any point and run it again: it goes on where it stopped, in either stage.

It makes up its own queries to a bank, and its model is tiny. For your own data, read a file with
`SharedFrame.from_files`, and remove `tok_tfm`, `config` and `pretrained` to get spaCy's tokens and fastai's pretrained
English model.
"""

import random

import pandas as pd
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    Perplexity,
    accuracy,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    set_seed,
    text_classifier_learner,
)

from fastai_memsafe import PeriodicSaveCallback, SafeTextDataLoaders, SharedFrame

OPENINGS = ["Hello ,", "Please help ,", "I think", "Can you tell me why", "Once again"]
TROUBLES = {
    "card": ["my card was stolen", "my new card has not arrived", "the machine kept my card"],
    "transfer": ["my transfer is still pending", "the money I sent has not arrived", "a transfer was declined"],
    "fees": ["I was charged twice", "there is an extra fee", "the exchange rate is wrong"],
}
TINY = {"emb_sz": 24, "n_hid": 24, "n_layers": 2}


def made_up_queries(count):
    chance = random.Random(0)
    topics = chance.choices(list(TROUBLES), k=count)
    texts = [f"{chance.choice(OPENINGS)} {chance.choice(TROUBLES[topic])}" for topic in topics]
    return pd.DataFrame({"text": texts, "topic": topics})


def checkpoints(stage):
    return PeriodicSaveCallback(every_minutes=5, fname=stage, resume=True)


set_seed(0)
rows = SharedFrame(made_up_queries(400))
shared = {"text_col": "text", "tok_tfm": BaseTokenizer(), "seed": 0, "bs": 16, "num_workers": 0}

# The language model needs no labels. Its epochs count windows of `seq_len` tokens.
dls_lm = SafeTextDataLoaders.from_df(rows, is_lm=True, seq_len=12, epoch_size=960, **shared)
config = {**awd_lstm_lm_config, **TINY}
learn = language_model_learner(dls_lm, AWD_LSTM, config, drop_mult=0.1, pretrained=False, metrics=Perplexity())
learn.fit_one_cycle(1, 5e-2, cbs=checkpoints("language_model"))
learn.save_encoder("encoder")
print("The language model writes:", learn.predict("I think my", 4, temperature=0.3, no_bar=True))

# The classifier must number its tokens as the encoder does.
dls = SafeTextDataLoaders.from_df(rows, label_col="topic", text_vocab=dls_lm.vocab, **shared)
config = {**awd_lstm_clas_config, **TINY}
learn = text_classifier_learner(dls, AWD_LSTM, config=config, drop_mult=0.1, pretrained=False, metrics=accuracy)
learn.load_encoder("encoder")
learn.fine_tune(1, 2e-2, cbs=checkpoints("classifier"))
print(f"Accuracy: {learn.validate()[1]:.2f}")
print("'Hello , there is an extra fee' is about:", learn.predict("Hello , there is an extra fee")[0])
