"""Time and peak memory of reading a task and opening all its images, as the data grows.

    python benchmarks/reading.py

The data is synthetic, in a temporary folder: five captions for each image, and images of 16 KB.
Each measurement has a process of its own, and counts the memory gained after the imports.
"""

import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from PIL import Image

from comem_jax.data.screening import screened
from comem_jax.data.task_reader import read_task


def picture() -> bytes:
    Image.new("RGB", (16, 16)).save(buffer := io.BytesIO(), "JPEG", comment=bytes(16_000))
    return buffer.getvalue()


def write_manifest(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.write("image,caption\n" if path.suffix == ".csv" else "")
        for row in range(rows):
            name, caption = f"{row // 5000}/{row // 5}.jpg", f"a red cup on a table, number {row}"
            image = path.parent / name
            if row % 5000 == 0:
                image.parent.mkdir()
                (original := image).write_bytes(picture())
            elif row % 5 == 0:
                image.hardlink_to(original)
            record = json.dumps({"image": name, "caption": caption})
            file.write(f'{name},"{caption}"\n' if path.suffix == ".csv" else f"{record}\n")


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def read(path: Path) -> str:
    before, start = megabytes("VmRSS"), time.perf_counter()
    task = read_task(path)
    middle = time.perf_counter()
    task = screened(task)
    seconds = f"{middle - start:.1f} | {time.perf_counter() - middle:.1f}"
    return f"{task.origin.usable:,} | {seconds} | {megabytes('VmHWM') - before:.0f}"


def measure(name: str, write: Callable[[Path, int], None], size: int, unit: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, name), size)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(
                f"| {name} | {size:,} {unit} | {process.submit(read, path).result()} |", flush=True
            )


if __name__ == "__main__":
    print("| Data | Size | Images | Reading, s | Opening the images, s | Peak memory, MB |")
    print("|---|---|---|---|---|---|")
    for manifest in ("rows.csv", "rows.jsonl"):
        for count in (100_000, 1_000_000):
            measure(manifest, write_manifest, count, "rows")
