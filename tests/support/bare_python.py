"""A Python that has numpy, safetensors and pullback, no other package, and no compiler."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pullback as pb
from pullback import backends, compiler


class BarePython:
    def __init__(self, folder):
        self._site = folder / "site"
        shutil.copytree(pb.__path__[0], self._site / "pullback")
        for package in (backends, compiler, pb.ir, pb.ops):
            link = self._site.joinpath(*package.__name__.split("."))
            if not link.exists():
                link.symlink_to(package.__path__[0])
        self.install("numpy")
        self.install("safetensors")

    def install(self, package):
        home = Path(importlib.import_module(package).__file__).parent
        # A wheel's own shared libraries lie beside it.
        for path in (home, home.with_suffix(".libs")):
            (self._site / path.name).symlink_to(path)

    def __call__(self, *arguments, through=(), **options):
        command = [*through, sys.executable, "-S", *map(str, arguments)]
        environment = {"PYTHONPATH": str(self._site), "PATH": ""}
        return subprocess.run(command, env=environment, capture_output=True, text=True, **options)
