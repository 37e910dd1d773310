"""Times loads over a slow network beside huggingface_hub and plain downloads: BENCH_BINARY COMMAND DATA [FILTER].

The AWS_* variables name an S3 server with a bucket `tests`. DATA holds the files of `bench.py`.
"""

from __future__ import annotations

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

import torch
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

RANKS, ROUNDS = 8, 3
CASES = {
    "f32 safetensors": "large.safetensors",
    "f32 .pt": "large.pt",
    "4 shards": "shards",
    "90 MB": "small.pt",
    "1 MB": "tiny.pt",
}
SERVED = [*CASES.values(), "large-legacy.pt", "dcp"]
SIGNED = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
# It prints milliseconds and peak megabytes, as our loads do. Importing is off the clock.
HUGGINGFACE_HUB = """
import sys, time, huggingface_hub, bench, torch
name, before, start = sys.argv[1], bench.megabytes("VmRSS:"), time.perf_counter()
if "." in name:
    path = huggingface_hub.hf_hub_download("org/name", name)
else:
    path = huggingface_hub.snapshot_download("org/name", allow_patterns=name + "/*") + "/" + name
kept = bench.load("copy", path, torch.float32)
print((time.perf_counter() - start) * 1e3, bench.megabytes("VmHWM:") - before)
"""

Run = Callable[[], list[float]]


def save_rank(data: Path, rank: int) -> None:
    distributed.init_process_group("gloo", f"file://{data}/meeting", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    whole = torch.load(data / "large.pt", mmap=True)
    shares = {key: DTensor.from_local(x.chunk(RANKS)[rank].clone(), mesh, [Shard(0)]) for key, x in whole.items()}
    checkpoint.save(shares, checkpoint_id=data / "dcp")


def write_distributed(data: Path) -> None:
    ranks = [multiprocessing.get_context("spawn").Process(target=save_rank, args=(data, n)) for n in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


def timed(*command: str | Path) -> list[float]:
    return [float(figure) for figure in subprocess.check_output(command).split()]


@dataclass
class Bench:
    bench: str
    command: str
    data: Path
    wanted: str

    def __post_init__(self) -> None:
        self.scratch, served = self.data / "scratch", self.data / "served"
        shutil.rmtree(served, ignore_errors=True)
        direct = os.environ["AWS_ENDPOINT_URL"]
        for name in SERVED:
            for file in self.files(name):
                (served / file).parent.mkdir(parents=True, exist_ok=True)
                (served / file).symlink_to(self.data / file)
                self.curl("--upload-file", str(self.data / file), f"{direct}/tests/{file}")
        arguments: list[str | Path] = [self.bench, "serve", served, direct.rsplit(":")[-1]]
        self.relay = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.web, self.s3 = (f"http://127.0.0.1:{port}" for port in self.relay_says())
        os.environ |= {"HF_ENDPOINT": self.web, "AWS_ENDPOINT_URL": self.s3, "HF_HOME": str(self.scratch)}
        os.environ["PYTHONPATH"] = str(Path(__file__).parent)
        self.places = {"Hub": "hf://org/name", "https": f"{self.web}/web", "S3": "s3://tests"}

    def files(self, name: str) -> list[str]:
        path = self.data / name
        return [f"{name}/{file.name}" for file in path.iterdir()] if path.is_dir() else [name]

    def relay_says(self) -> list[int]:
        assert self.relay.stdout
        return [int(figure) for figure in self.relay.stdout.readline().split()]

    def traffic(self) -> list[int]:
        """Requests and bytes since the last call."""
        print(file=self.relay.stdin, flush=True)
        return self.relay_says()

    def curl(self, *arguments: str) -> None:
        login = f"{os.environ['AWS_ACCESS_KEY_ID']}:{os.environ['AWS_SECRET_ACCESS_KEY']}"
        subprocess.run(["curl", "-sSf", "--retry", "5", *SIGNED, "--user", login, *arguments], check=True)

    def plain(self, place: str, name: str, load: Run) -> list[float]:
        """Each file on a connection of its own, all at once, and then our own load from disk."""
        start, root = time.perf_counter(), f"{self.s3}/tests" if place == "S3" else f"{self.web}/web"
        fetch = lambda file: self.curl("--create-dirs", "-o", str(self.scratch / file), f"{root}/{file}")  # noqa: E731
        with ThreadPoolExecutor(RANKS + 1) as pool:
            list(pool.map(fetch, self.files(name)))
        download_ms = (time.perf_counter() - start) * 1e3
        load_ms, megabytes = load()
        return [download_ms + load_ms, megabytes]

    def inspect(self, source: str) -> list[float]:
        start = time.perf_counter()
        subprocess.run([self.command, "inspect", source], check=True, stdout=subprocess.DEVNULL)
        return [(time.perf_counter() - start) * 1e3, float("nan")]

    def row(self, title: str, run: Run) -> None:
        if self.wanted not in title:
            return
        rounds = []
        for _ in range(ROUNDS):
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.traffic()
            rounds.append([*run(), *self.traffic()])
        milliseconds, peak, requests, received = map(statistics.median, zip(*rounds, strict=True))
        figures = f"{milliseconds / 1e3:.2f} | {requests:.0f} | {received / 1e6:.2f} | {peak:.0f}"
        print(f"| {title} | {figures} |", flush=True)

    def whole_loads(self) -> None:
        for case, name in CASES.items():
            load = partial(timed, self.bench, "once", case)
            for place, address in self.places.items():
                # A web folder cannot be listed.
                if place != "https" or "." in name:
                    for loader in ["IntoBurn", "IntoCandleModel"]:
                        self.row(f"{case}, {place}, {loader}", partial(load, loader, address))
            self.row(f"{case}, huggingface_hub", partial(timed, sys.executable, "-B", "-c", HUGGINGFACE_HUB, name))
            for place in ["https", "S3"]:
                from_disk = partial(load, "IntoCandleModel", self.scratch)
                self.row(f"{case}, {place}, plain download", partial(self.plain, place, name, from_disk))

    def headers(self) -> None:
        for name in ["large.safetensors", "large.pt", "large-legacy.pt", "shards", "dcp"]:
            for place in ["Hub", "S3"]:
                self.row(f"inspect {name}, {place}", partial(self.inspect, f"{self.places[place]}/{name}"))

    def shares(self) -> None:
        share = partial(timed, self.bench, "share")
        for name, place in [("large.safetensors", "Hub"), ("large.pt", "Hub"), ("dcp", "S3")]:
            for dim, ranks in [(0, RANKS), (0, RANKS + 4), (1, RANKS)]:
                source = f"{self.places[place]}/{name}"
                title = f"rank 3 of {ranks} along {dim}, {name}, {place}"
                self.row(title, partial(share, source, str(dim), str(ranks)))
        from_disk = partial(share, self.scratch / "dcp", "0", str(RANKS))
        self.row("rank 3 of 8, dcp, S3, plain download", partial(self.plain, "S3", "dcp", from_disk))


def main(bench: str, command: str, data: str, wanted: str = "") -> None:
    if not Path(data, "dcp", ".metadata").exists():
        write_distributed(Path(data))
    runs = Bench(bench, command, Path(data), wanted)
    print("| Work | Seconds | Requests | MB received | Peak MB |\n|---|--:|--:|--:|--:|")
    runs.headers()
    runs.shares()
    runs.whole_loads()


if __name__ == "__main__":
    main(*sys.argv[1:])
