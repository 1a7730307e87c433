"""Write the module that index.html trains. Then serve this folder, and open it in a browser.

python export.py && python -m http.server --bind 127.0.0.1
"""

import sys
from pathlib import Path

import torch
from torch import nn

import pullback as pb

FOLDER = Path(__file__).with_name("build")
# As in app.js and strokes.js.
BATCH, SIDE, SYMBOLS = 32, 20, 4


def main(folder: str | Path = FOLDER) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * (SIDE // 4) ** 2, SYMBOLS)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    example = torch.rand(BATCH, 1, SIDE, SIDE), torch.randint(SYMBOLS, (BATCH,))
    step = pb.train_step(model, nn.functional.cross_entropy, optimizer, example)
    step.emit_js(folder, "symbols", entry_points=["run", "predict"])


if __name__ == "__main__":
    main(*sys.argv[1:])
