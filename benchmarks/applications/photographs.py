"""JPEG photographs to float batches, against stock fastai and a hand-written torchvision loop."""

from __future__ import annotations

import resource
import statistics
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    RandomResizedCrop,
    Resize,
    imagenet_stats,
    parent_label,
)
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, Dataset
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

from benchmarks.support.measure import median_ratio, report, workspace
from fastai_memsafe import safe_dataloaders

BATCH = 32
MIN_SCALE = 0.35
# A file's size, the model's, the images in a timed pass, and the targets against stock and against torchvision
CASES = [((64, 64), 64, 1024, 3, 1.5), ((500, 375), 224, 96, 1.25, 1), ((1600, 1200), 224, 32, 1.25, 1.5)]


def write_photographs(folder: Path, size: tuple[int, int], count: int) -> list[Path]:
    """Different parts of scikit-learn's two photographs, 640 pixels wide, as JPEGs of quality 90."""
    rng, sources, paths = np.random.default_rng(0), list(map(Image.fromarray, load_sample_images().images)), []
    for number in range(count):
        source = sources[number % 2]
        height = rng.uniform(0.6, 1) * source.height
        width = height * size[0] / size[1]
        left, top = rng.uniform(0, source.width - width), rng.uniform(0, source.height - height)
        paths.append(folder / f"{size[0]}" / f"{number % 2}" / f"{number}.jpg")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        source.resize(size, box=(left, top, left + width, top + height)).save(paths[-1], quality=90)
    return paths


def block(item_tfm: Any) -> DataBlock:
    def all_in_both(items: Any) -> list[list[int]]:
        return [list(range(len(items)))] * 2

    return DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=all_in_both, item_tfms=item_tfm)


class HandWritten(Dataset):
    """torchvision's own advice for speed: decode to a uint8 tensor, and transform that."""

    def __init__(self, paths: list[Path], transform: Any) -> None:
        self.paths, self.labels, self.transform = list(map(str, paths)), [int(p.parent.name) for p in paths], transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(decode_image(self.paths[index], ImageReadMode.RGB)), self.labels[index]


class TorchvisionLoop:
    def __init__(self, paths: list[Path], transform: Any, workers: int) -> None:
        self.loader = DataLoader(HandWritten(paths, transform), BATCH, shuffle=True, num_workers=workers)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((x.float().div_(255), y) for x, y in self.loader)


def cpu_seconds(batches: Iterable[Any]) -> float:
    """Of this process and its workers, which have ended by the end of the pass."""

    def used() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    started = used()
    deque(batches, maxlen=0)
    return used() - started


def compare(title: str, paths: list[Path], tfms: tuple[Any, Any], workers: int, rounds: int, targets: Any) -> None:
    options = {"bs": BATCH, "num_workers": workers}
    loaders = {
        "stock": block(tfms[0]).dataloaders(paths, **options).train,
        "default": safe_dataloaders(block(tfms[0]), paths, **options).train,
        "torchvision": TorchvisionLoop(paths, tfms[1], workers),
        "fast_images": safe_dataloaders(block(tfms[0]), paths, fast_images=True, **options).train,
    }
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(rounds):
        for name, loader in loaders.items():
            seconds[name].append(cpu_seconds(loader))
    each = {name: f"{statistics.median(times) / len(paths) * 1e6:,.0f} µs" for name, times in seconds.items()}
    for (ours, peer), target in zip((("default", "stock"), ("fast_images", "torchvision")), targets, strict=True):
        ratio = median_ratio(seconds[peer], seconds[ours])
        result = f"{each[ours]} of CPU an image; {ratio:.2f}x as fast as {peer} ({each[peer]})"
        report(f"{title}, {workers} workers: {ours}", result, f"{target:g}x", ratio >= target)


def pretrained_resnet() -> torch.nn.Module | None:
    try:
        import timm

        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:  # No timm, or no way to download
        print(f"Skipping the pretrained ResNet-18: {type(error).__name__}")
        return None


def differences(title: str, paths: list[Path], size: int, model: torch.nn.Module | None) -> None:
    """Between the default's pixels, which are stock's, and those of `fast_images`, for the same random crops."""
    options = {"bs": len(paths), "num_workers": 0, "seed": 0}
    loaders = (safe_dataloaders(block(Resize(size)), paths, fast_images=fast, **options) for fast in (False, True))
    exact, fast = (next(iter(dls.train))[0].as_subclass(torch.Tensor) for dls in loaders)
    levels = ((exact - fast) * 255).round().abs().numpy()
    result = f"mean {levels.mean():.2f}, 99% within {np.percentile(levels, 99):.0f}, at most {levels.max():.0f}"
    report(f"{title}: difference of fast_images, in levels of 255", result)
    if model is not None and size == 224:
        mean, std = (torch.tensor(values)[:, None, None] for values in imagenet_stats)
        with torch.no_grad():
            theirs, ours = (model((x - mean) / std).softmax(1) for x in (exact, fast))
        same, change = (theirs.argmax(1) == ours.argmax(1)).sum(), (theirs - ours).abs().amax(1)
        result = f"the same class for {same} of {len(paths)}; a probability moves by {change.mean():.4f} on average"
        report(f"{title}: ResNet-18 both ways", f"{result}, and at most {change.max():.4f}")


def main(quick: bool = False) -> None:
    warnings.filterwarnings("ignore", "The image decoding and encoding capabilities")
    threads, model = torch.get_num_threads(), None if quick else pretrained_resnet()
    with workspace(0.1) as folder:
        for file_size, size, count, *targets in CASES:
            title, files = "{}x{} to {} px".format(*file_size, size), write_photographs(folder, file_size, BATCH)
            differences(title, files[: 4 if quick else 24], size, model)
            paths = files * (1 if quick else count // BATCH)
            resize = Resize(size), v2.Compose([v2.RandomCrop(min(file_size)), v2.Resize(size)])
            crop = RandomResizedCrop(size, min_scale=MIN_SCALE), v2.RandomResizedCrop(size, (MIN_SCALE, 1))
            torch.set_num_threads(1)  # Idle threads spin, which would count as CPU time.
            try:
                compare(f"{title}, Resize", paths, resize, 0, 1 if quick else 3, targets)
                compare(f"{title}, RandomResizedCrop", paths, crop, 0, 1 if quick else 3, targets)
                if not quick:  # Longer, since starting the workers is part of each pass.
                    compare(f"{title}, RandomResizedCrop", paths * 4, crop, 2, 2, targets)
            finally:
                torch.set_num_threads(threads)
