"""Takes memory addresses and random ids out of what torch saves, so that a fixture is the same on every run."""

from __future__ import annotations

import itertools
import json
import random
import struct
import uuid
from pathlib import Path
from typing import Any
from unittest import mock

import torch

LEGACY_SAVE = torch.serialization._legacy_save
# As long as a real address, which the legacy format uses for a storage's key.
FIRST_ADDRESS = 94_000_000_000_000


def start_over(seed: int) -> None:
    addresses, ids = itertools.count(FIRST_ADDRESS, 64), random.Random(seed)

    def legacy_save(*arguments: Any) -> None:
        known: dict[int, int] = {}

        def address(storage: Any) -> int:
            return known.setdefault(torch._C.StorageBase._cdata.__get__(storage), next(addresses))

        with mock.patch.object(torch.UntypedStorage, "_cdata", property(address), create=True):
            LEGACY_SAVE(*arguments)

    torch.manual_seed(seed)
    mock.patch.object(torch.serialization, "_legacy_save", legacy_save).start()
    # A distributed checkpoint records one for its save.
    mock.patch.object(uuid, "uuid4", lambda: uuid.UUID(int=ids.getrandbits(128), version=4)).start()


def sort_metadata(path: Path) -> None:
    """Safetensors writes it in a random order."""
    with path.open("r+b") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
        if header.get("__metadata__"):
            header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
            text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
            assert len(text) <= length
            file.seek(8)
            file.write(text.ljust(length))
