"""Check and time pullback on a GPU, within a time limit, and write a report as the results come.

It installs nothing and needs no network: it takes pullback from this tree, and TVM from the
archives of gpu_pack.py if they are there. It writes only to build/gpu and to the output folder.
"""

from __future__ import annotations

import argparse
import configparser
import importlib.util
import os
import shutil
import signal
import site
import sys
import tarfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build" / "gpu"
WORK = FOLDER / "work"
SECONDS = 450


def main() -> int:
    start = time.monotonic()
    parser = _parser()
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _prepare_environment([_installed_project(), *map(_unpacked, sorted(FOLDER.glob("*.tar.xz")))])
    if importlib.util.find_spec("tvm") is None:
        parser.error(f"expected TVM, or {FOLDER / 'tvm.tar.xz'} from `make gpu-pack`; got neither")

    from benchmarks.report import pages, parts, supervisor

    try:
        cases = parts.chosen(options.names, options.target)
    except LookupError as error:
        parser.error(str(error))
    report = pages.Report(options.output, cases, start)
    # A longer limit is for a slower machine, where each case needs longer too.
    patience = max(1, options.seconds / SECONDS)
    supervisor.run(cases, report.add, options.jobs, start + options.seconds, patience)
    print(report.summary())
    return int(report.has_failures)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="patterns such as steps, speed/conv.56 or '*/tt.*' (default: all)")
    add("--output", type=Path, default=FOLDER / "report", help="the folder for the report and log")
    add("--seconds", type=float, default=SECONDS, help=f"the time limit (default: {SECONDS})")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="cases to prepare at once")
    add("--target", choices=["cuda", "cuda-sim"], default="cuda", help="cuda-sim is a rehearsal")
    return parser


def _installed_project() -> Path:
    """The packages and entry points of pyproject.toml, as pip would lay them out."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, folder = settings["project"], WORK / "project"
    shutil.rmtree(folder, ignore_errors=True)
    for package, source in settings["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / source, folder.joinpath(*package.split(".")))
    name, version = project["name"], project["version"]
    (about := folder / f"{name}-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with (about / "entry_points.txt").open("w") as file:
        entry_points.write(file)
    return folder


def _unpacked(path: Path) -> Path:
    with tarfile.open(path) as archive:
        folder = WORK / archive.pax_headers["packages"].replace(" ", ",")
        python = "{}.{}".format(*sys.version_info)
        if (packed_for := archive.pax_headers["python"]) != python:
            sys.exit(f"{path}: expected an archive for Python {python}, got one for {packed_for}")
        if not folder.exists():
            shutil.rmtree(draft := WORK / "unpacking", ignore_errors=True)
            archive.extractall(draft, filter="data")
            draft.rename(folder)
    return folder


def _prepare_environment(packages: list[Path]) -> None:
    """For this process and its children. Libraries keep their caches under these folders."""
    sys.path[:0] = map(str, [*packages, ROOT, ROOT / "tests" / "support"])
    sys.pycache_prefix = str(WORK / "bytecode")
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    for variable in ("HOME", "TMPDIR", "XDG_CACHE_HOME", "PULLBACK_CACHE_DIR"):
        (folder := WORK / variable.lower()).mkdir(exist_ok=True)
        os.environ[variable] = str(folder)
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
    # Every case starts by importing torch, which is several times slower without bytecode.
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


if __name__ == "__main__":
    sys.exit(main())
