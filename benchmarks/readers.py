"""The time and the peak memory of opening a data file, in each format and at two sizes: python benchmarks/readers.py"""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

from keelrl_train.data.readers import open_rows


def write_files(folder: Path, count: int) -> None:
    import pyarrow.json
    import pyarrow.parquet

    with (folder / "rows.jsonl").open("w") as jsonl, (folder / "rows.csv").open("w") as table:
        table.write("prompt,answer\n")
        for number in range(count):
            prompt = f"A shop sells {number} apples on Monday, and {number % 977} more on Tuesday. " * 3
            jsonl.write(json.dumps({"prompt": prompt, "answer": str(number)}) + "\n")
            table.write(f'"{prompt}",{number}\n')
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / "rows.jsonl"), folder / "rows.parquet")


def measure(path: Path) -> str:
    started = time.perf_counter()
    rows = open_rows(str(path))
    seconds = time.perf_counter() - started
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    for index in range(0, len(rows), 100):
        assert rows[index]["answer"] == str(index)
    return f"{path.suffix:<9}{len(rows):>10,} rows {seconds:5.1f} s {peak_kib >> 10:5} MiB"


if __name__ == "__main__":
    # A fresh process for each task, so that each peak is its own.
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for count in (100_000, 1_000_000):
            pool.apply(write_files, (Path(name), count))
            for path in sorted(Path(name).iterdir()):
                print(pool.apply(measure, (path,)))
