"""Under other trainers, ranks get their own rows, and a trainer's own resume gives an unbroken run's batches."""

import os
from importlib import import_module
from itertools import chain

import pytest
import torch
from processes import in_child
from ranks import two_ranks
from torch.utils.data import get_worker_info

from fastai_memsafe import SafeDataLoader, SafeDL

pytestmark = pytest.mark.slow


class Rows:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return {"x": torch.tensor([index, torch.rand(())])}


def rows_in(batches):
    return [int(row) for batch in batches for row, _ in batch]


def lightning_batches(loader, resume=None, ranks=1):
    lightning = import_module("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(2, 1), []

        def training_step(self, batch):
            self.seen.append(batch["x"].tolist())
            return self.layer(batch["x"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options |= {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", "callbacks": [saving]}
    module = Module()
    lightning.Trainer(max_epochs=3, **options).fit(module, loader, ckpt_path=resume and f"step={resume}.ckpt")
    return module.seen


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": True, "epoch_size": 16}], ids=["all", "short"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(ranks, options):
    pytest.importorskip("lightning")

    def script():
        def loader():
            seed = {"seed": 0} if ranks > 1 and "epoch_size" not in options else {}
            return SafeDataLoader(Rows(), 4 // ranks, num_workers=1, **options, **seed)

        torch.manual_seed(int(os.environ.get("RANK", 0)))
        unbroken = lightning_batches(loader(), ranks=ranks)
        each = len(unbroken) // 3
        for step in (each + 1, each):
            assert lightning_batches(loader(), resume=step, ranks=ranks) == unbroken[step:], step
        return unbroken

    runs = two_ranks(script) if ranks > 1 else [in_child(script)]
    assert sorted(rows_in(chain(*(run[:6] for run in runs)))) == list(range(24)) or "epoch_size" in options
    assert len(set(rows_in(chain(*(run[:4] for run in runs))))) == 16


def test_lightning_refuses_a_safedl_on_two_ranks():
    pytest.importorskip("lightning")

    def script():
        with pytest.raises(TypeError, match="Every rank would train on the same rows"):
            lightning_batches(SafeDL(Rows(), 2, num_workers=0), ranks=2)

    two_ranks(script)


@pytest.mark.parametrize("kind", [SafeDataLoader, SafeDL])
def test_accelerate(kind):
    accelerate = pytest.importorskip("accelerate")

    def script():
        def prepared():
            return accelerator.prepare(kind(Rows(), batch_size=2, shuffle=True, epoch_size=12, num_workers=0))

        accelerator = accelerate.Accelerator(cpu=True)
        torch.manual_seed(accelerator.process_index)
        dl = prepared()
        epochs = [rows_in(batch["x"] for batch in dl) for _ in range(2)]
        if kind is SafeDataLoader:
            torch.manual_seed(accelerator.process_index)
            (dl := prepared()).set_epoch(1)
            assert rows_in(batch["x"] for batch in accelerator.skip_first_batches(dl, 1)) == epochs[1][2:]
        return epochs[0] + epochs[1]

    assert sorted(chain(*two_ranks(script))) == list(range(24))


def test_hugging_faces_trainer_with_the_line_that_keeps_our_workers():
    transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    Trainer = transformers.Trainer

    class Struck(Rows):
        def __getitem__(self, index):
            if index == 5 and get_worker_info() and not os.path.exists("struck"):
                open("struck", "w").close()
                os._exit(1)
            return super().__getitem__(index)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(2, 1), []

        def forward(self, x):
            self.seen.append(x.tolist())
            return {"loss": self.layer(x).mean()}

    class Ours(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(SafeDataLoader(Struck(), 2, True, num_workers=1, epoch_size=12, seed=0))

    def rows(checkpoint=None):
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "ddp_backend": "gloo"}
        arguments = transformers.TrainingArguments("run", num_train_epochs=3, save_steps=1, **options)
        Ours(model := Model(), arguments).train(checkpoint)
        return rows_in(model.seen)

    def script():
        accelerate.data_loader.DataLoader = SafeDataLoader
        unbroken = rows()
        assert rows("run/checkpoint-4") == unbroken[8:] and rows("run/checkpoint-3") == unbroken[6:]
        return unbroken[:12]

    assert sorted(chain(*two_ranks(script))) == list(range(24)) and os.path.exists("struck")
