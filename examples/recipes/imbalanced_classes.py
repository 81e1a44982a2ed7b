"""One row in fifty is of the rare class. How many of those do shuffled, balanced and hard-mined epochs find?"""

import numpy as np
import pandas as pd
from fastai.tabular.all import Precision, Recall, set_seed, tabular_learner

from fastai_memsafe import HardMiningCallback, SafeFoldSplitter, SafeTabularDataLoaders, SharedFrame

generator = np.random.default_rng(0)
is_rare = generator.random(6000) < 0.02
a, b = generator.normal(size=(2, 6000)) + 2 * is_rare
rows = SharedFrame(pd.DataFrame({"a": a, "b": b, "kind": np.where(is_rare, "rare", "common")}))
splitter = SafeFoldSplitter(0, stratify="kind")

for name, choice, cbs in [
    ("Shuffled", {}, []),
    ("Balanced", {"balance_by": "kind"}, []),
    ("Hard-mined", {}, [HardMiningCallback()]),
]:
    set_seed(0)
    dls = SafeTabularDataLoaders.from_df(rows, y_names="kind", splitter=splitter, bs=400, **choice)
    learn = tabular_learner(dls, layers=[], config={"bn_cont": False}, metrics=[Recall(), Precision()])
    with learn.no_bar(), learn.no_logging():
        learn.fit(3, 0.3, cbs=cbs)
    recall, precision = learn.final_record[-2:]
    print(f"{name}: finds {recall:.0%} of the rare rows, and {precision:.0%} of its alarms are right")
