"""Pack TVM for gpu_report.py, on an x86-64 machine with torch but without network.

Each archive fits one transfer beside the project. They hold nothing of the project itself, and
are packed again only when pyproject.toml asks for other versions.
"""

from __future__ import annotations

import argparse
import lzma
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "gpu"
# Only the cpu target needs the linker.
ARCHIVES = {"tvm": ("apache-tvm", "apache-tvm-ffi"), "linker": ("apache-tvm-ffi-orcjit",)}
TRANSFER_BYTES = 64 << 20
# What serves only to build C++ against TVM.
UNUSED = {"3rdparty", "bin", "cmake", "include", "lib64", "share", "src", "web"}
# Most of it is machine code, in which the first filter makes calls to one function equal bytes.
FILTERS = [
    {"id": lzma.FILTER_X86},
    {"id": lzma.FILTER_LZMA2, "preset": 9, "nice_len": 128, "lc": 2},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version (default: 3.12)")
    python = parser.parse_args().python
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    project_bytes = _project_bytes()
    for name, packages in ARCHIVES.items():
        path = FOLDER / f"{name}.tar.xz"
        pins = [pin for pin in dependencies if pin.partition("==")[0] in packages]
        label = {"python": python, "packages": " ".join(pins)}
        if _label_of(path) != label:
            print(f"packing {label['packages']}, which takes minutes", flush=True)
            _pack(path, pins, label)
        total = path.stat().st_size + project_bytes
        size = f"{path.relative_to(ROOT)}: {total / 2**20:.1f} MiB with the project"
        if total > TRANSFER_BYTES:
            sys.exit(f"{size}, but one transfer carries {TRANSFER_BYTES >> 20} MiB")
        print(size)


def _project_bytes() -> int:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def _label_of(path: Path) -> dict[str, str] | None:
    if not path.exists():
        return None
    with tarfile.open(path) as archive:
        return dict(archive.pax_headers)


def _pack(path: Path, pins: Sequence[str], label: dict[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        site, draft = Path(folder, "site"), Path(folder, path.name)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        platform = ["--python-version", label["python"], "--platform", "manylinux_2_28_x86_64"]
        subprocess.run([*install, *platform, "--target", str(site), *pins], check=True)
        with (
            lzma.open(draft, "wb", filters=FILTERS) as packed,
            tarfile.open(fileobj=packed, mode="w", pax_headers=label) as archive,
        ):
            # Files of one kind compress better together.
            for file in sorted(site.rglob("*"), key=lambda file: (file.suffix, file)):
                name = file.relative_to(site)
                if file.is_file() and UNUSED.isdisjoint(name.parts):
                    archive.add(file, name)
        draft.replace(path)


if __name__ == "__main__":
    main()
