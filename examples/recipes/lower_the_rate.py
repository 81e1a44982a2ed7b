"""Stop a fit whose learning rate is too high, and go on from the same batch with a lower one."""

import signal

import numpy as np
import pandas as pd
import torch
from fastai.vision.all import Callback, ColReader, DataBlock, Learner, MSELossFlat, RegressionBlock, set_seed

from fastai_memsafe import PeriodicSaveCallback, safe_dataloaders


class PressCtrlC(Callback):
    """Stands in for you, when you see the loss jump about."""

    def after_batch(self):
        if self.training and self.train_iter == 13:
            signal.raise_signal(signal.SIGINT)

    def identity(self):
        return {}  # It is no part of the experiment.


def new_learner():
    set_seed(0)
    rows = pd.DataFrame(np.random.rand(200, 2), columns=["a", "b"]).eval("y = 3 * a - b")
    block = DataBlock((RegressionBlock, RegressionBlock), get_x=ColReader(["a", "b"]), get_y=ColReader("y"))
    return Learner(safe_dataloaders(block, rows, bs=16, num_workers=0), torch.nn.Linear(2, 1), MSELossFlat())


signal.signal(signal.SIGINT, signal.default_int_handler)  # A script that runs in the background ignores Ctrl-C.
learn = new_learner()
try:
    learn.fit(2, 3.0, cbs=[PeriodicSaveCallback(fname="lower_the_rate"), PressCtrlC()])
except KeyboardInterrupt:
    print(f"Stopped after {learn.train_iter} steps, with a training loss of {learn.smooth_loss.item():.4f}")

# This part could as well be another run, on another day.
learn = new_learner()
learn.fit(5, 0.1, cbs=PeriodicSaveCallback(fname="lower_the_rate", resume=True, allow_changes=True))
print(f"Finished after {learn.train_iter} steps in all, with a validation loss of {learn.final_record[1]:.4f}")
