"""Seeds both fuzz targets from the fixtures: each file, each zip again with its CRCs off, and each pickle in a zip."""

import re
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
DIRECTORY_CRC = re.compile(rb"(PK\x01\x02.{12}).{4}", re.DOTALL)


def add(target: str, name: str, data: bytes) -> None:
    folder = HERE / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


for path in (HERE.parent / "tests" / "fixtures").glob("f[op]*/**/*.*"):
    name, data = f"{path.parent.name}-{path.name}", path.read_bytes()
    if path.suffix != ".json":
        add("source", name, data)
    if path.suffix == ".pkl":
        add("pickle", name, data)
    if data.startswith(b"PK") and path.suffix != ".distcp":
        add("source", f"{name}-no-crc", DIRECTORY_CRC.sub(rb"\1\0\0\0\0", data))
        with zipfile.ZipFile(path) as archive:
            for entry in archive.namelist():
                if entry.endswith("/data.pkl"):
                    add("pickle", name, archive.read(entry))
