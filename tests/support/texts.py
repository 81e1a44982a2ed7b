"""Small texts and models that the tests of text share."""

from pathlib import Path

import numpy as np
import pandas as pd
from fastai.text import all as text

SPACES = text.BaseTokenizer()
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


def queries(n):
    rng = np.random.default_rng(0)
    words = np.array([f"w{i}" for i in range(n // 3)] + ["Card", "LOST", "!"])
    texts = [" ".join(rng.choice(words, rng.integers(1, 30))) for _ in range(n)]
    return pd.DataFrame(
        {"text": texts, "title": rng.choice(words, n), "category": rng.choice(["a", "b"], n), "id": range(n)}
    )


def write_folder(n=48, root="corpus"):
    """Laid out as the IMDb reviews are."""
    path = Path(root, "reviews")
    for row in queries(n).itertuples():
        part = ("train", "train", "test", "unsup")[row.id % 4]
        folder = path / part if part == "unsup" else path / part / row.category
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{row.id}.txt").write_text(row.text)
    return path


def language_learner(dls, **kwargs):
    config = {**text.awd_lstm_lm_config, **TINY}
    return text.language_model_learner(dls, text.AWD_LSTM, config=config, pretrained=False, **kwargs)


def classifier(dls, **kwargs):
    config = {**text.awd_lstm_clas_config, **TINY}
    return text.text_classifier_learner(dls, text.AWD_LSTM, config=config, pretrained=False, **kwargs)
