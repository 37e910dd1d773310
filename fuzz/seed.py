"""Seeds the fuzz targets from the fixtures: each file and folder, zips with their CRCs off, and the pickles in them."""

import re
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
DIRECTORY_CRC = re.compile(rb"(PK\x01\x02.{12}).{4}", re.DOTALL)


def without_crcs(data: bytes) -> bytes:
    return DIRECTORY_CRC.sub(rb"\1\0\0\0\0", data)


def add(target: str, name: str, data: bytes) -> None:
    folder = HERE / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


FIXTURES = HERE.parent / "tests" / "fixtures"
for case in filter(Path.is_dir, [*FIXTURES.glob("quantized/*"), *FIXTURES.glob("ranks/*")]):
    files = [path.name.encode() + b"\n" + without_crcs(path.read_bytes()) for path in case.rglob("*.*")]
    add("folder", case.name, b"\n--end of file--\n".join(files))

for path in [*FIXTURES.glob("f[op]*/**/*.*"), *FIXTURES.glob("containers/*"), *FIXTURES.glob("ranks/fsdp/*")]:
    name, data = f"{path.parent.name}-{path.name}", path.read_bytes()
    if path.suffix != ".json":
        add("source", name, data)
    if path.suffix == ".pkl":
        add("pickle", name, data)
    if data.startswith(b"PK") and path.suffix != ".distcp":
        add("source", f"{name}-no-crc", without_crcs(data))
        with zipfile.ZipFile(path) as archive:
            for entry in archive.namelist():
                if entry.endswith("/data.pkl"):
                    add("pickle", name, archive.read(entry))
