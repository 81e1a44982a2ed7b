"""The RAM for reading the annotations of a 1 GB file in COCO's layout, which is one JSON object on one line."""

from __future__ import annotations

import json
import time
from pathlib import Path

import fastprogress  # noqa: F401 (fastai imports it too, so it belongs in the baseline)
import numpy as np

from benchmarks.support.measure import mark, report, watch, workspace
from fastai_memsafe.core.frame import SharedFrame

POLYGONS = 1000
CROWD = {"counts": list(range(300)), "size": [480, 640]}  # One annotation in a hundred has run lengths instead.


def write_coco(path: Path, size: int) -> int:
    """A tenth of the file is images, which come first and must be stepped over. Gives the number of annotations."""
    rng = np.random.default_rng(0)
    shapes = [
        json.dumps(CROWD if i % 100 == 99 else [(640 * rng.random(2 * rng.integers(8, 50))).round(2).tolist()])
        for i in range(POLYGONS)
    ]
    n_images = n = 0
    with path.open("w") as file:
        written = file.write('{"info": {"year": 2017}, "images": [')
        while written < size // 10:
            image = f'{{"id": {n_images}, "file_name": "{n_images:012}.jpg", "height": 480, "width": 640}}'
            written += file.write(", " * bool(n_images) + image)
            n_images += 1
        written += file.write('], "annotations": [')
        while written < size:
            facts = f'"area": {n % 9000}.25, "image_id": {n % n_images}, "bbox": [1.5, 2.0, 30.25, 40.0], "id": {n}'
            written += file.write(", " * bool(n) + f'{{"segmentation": {shapes[n % POLYGONS]}, {facts}}}')
            n += 1
        file.write('], "categories": [{"id": 1, "name": "cat"}]}')
    return n


def convert(path: str, n: int) -> None:
    mark("start")
    started = time.process_time()
    frame = SharedFrame.from_files(path, records="annotations")
    assert len(frame) == n and frame.iloc[-1]["id"] == n - 1 and frame.iloc[99]["segmentation"] == CROWD
    mark("end", seconds=time.process_time() - started)


def main(quick: bool = False) -> None:
    size = 2**22 if quick else 2**30
    with workspace(2.5 * size / 2**30) as folder:
        n = write_coco(folder / "instances.json", size)
        marks, readings = watch("benchmarks.storage.coco", "convert", str(folder / "instances.json"), n)
    peak = max(reading["extra"] for reading in [*readings, marks["end"]])
    result = f"{peak:.0f} MB, in {marks['end']['seconds']:.0f} s of CPU time"
    report(f"Peak extra RAM for {n:,} annotations in a COCO file of {size // 2**20:,} MB", result, "200 MB", peak < 200)


if __name__ == "__main__":
    main()
