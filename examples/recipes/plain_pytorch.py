"""A plain PyTorch loop that resumes exactly. Kill it at any moment, and run it again."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fastai_memsafe import Checkpointer, RAMMonitor, SafeDL

torch.manual_seed(0)
points = torch.randn(1200, 2)
is_outside = (points.norm(dim=1) > 1.2).long()
train = SafeDL(TensorDataset(points[200:], is_outside[200:]), batch_size=50, shuffle=True, num_workers=1)
valid = SafeDL(TensorDataset(points[:200], is_outside[:200]), batch_size=200, num_workers=0)

n_epochs, batches_in_a_step = 2, 2
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2))
opt = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=n_epochs * len(train) // batches_in_a_step)


def accuracy() -> float:
    model.eval()
    with torch.no_grad():
        return sum((model(x).argmax(1) == y).sum().item() for x, y in valid) / len(valid.dataset)


parts = {"model": model, "opt": opt, "train": train}
with Checkpointer("run", parts, every_batches=15, ram=RAMMonitor(stop_at=0.95)) as checkpointer:
    for epoch in checkpointer.epochs(n_epochs):
        model.train()
        for number, (x, y) in checkpointer.enumerate(train, start=1):
            nn.functional.cross_entropy(model(x), y).backward()
            if number % batches_in_a_step == 0:
                opt.step()
                opt.zero_grad()
                schedule.step()
            checkpointer.step()
        print(f"Epoch {epoch}: accuracy {accuracy():.3f}")

print(f"Final accuracy {accuracy():.3f}, saved in {checkpointer.last_saved_path}")
