"""The recorded outcomes, and the page of the manual that shows them."""

import json
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from tests.zoo import judging
from tests.zoo.catalogue import BUILDERS, FAMILIES

OUTCOMES = Path(__file__).with_name("outcomes.json")
PAGE = Path(__file__).parents[2] / "docs" / "models.md"
LIBRARIES = ("torch", "transformers", "torchvision", "timm")


def recorded():
    """By name and way, the verdict followed by its notes. Also the libraries' versions."""
    return json.loads(OUTCOMES.read_text())


def record(results):
    outcomes = recorded() | {"versions": {name: version(name).split("+")[0] for name in LIBRARIES}}
    for name, way, outcome in results:
        outcomes.setdefault(name, {})[way] = outcome
    lines = [
        f'"{name}": {json.dumps(outcomes[name], sort_keys=True, ensure_ascii=False)}'
        for name in ("versions", *BUILDERS)
    ]
    OUTCOMES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page(outcomes))


def summary(verdict, *notes):
    """The kind of an outcome, and what to say of it."""
    if verdict == "refused":
        return verdict, f"Refused: {'; '.join(notes)}"
    if notes:
        return "in part", f"Right. Left to torch: {'; '.join(notes)}"
    return verdict, verdict.capitalize()


def page(outcomes):
    counts, sections = Counter(), []
    for title, family in FAMILIES.items():
        rows = [f"## {title}", "", "| Model | `train_step` | `torch.compile` |", "|---|---|---|"]
        for name in family:
            cells = {way: summary(*outcomes[name][way]) for way in judging.WAYS}
            counts.update((way, kind) for way, (kind, _) in cells.items())
            rows.append(f"| `{name}` | {' | '.join(text for _, text in cells.values())} |")
        sections.append("\n".join(rows))

    def count(*kinds):
        return " | ".join(str(sum(counts[way, kind] for kind in kinds)) for way in judging.WAYS)

    versions = ", ".join(f"{name} {outcomes['versions'][name]}" for name in LIBRARIES)
    tables = "\n\n".join(sections)
    return f"""\
# Models

These {len(BUILDERS)} architectures were chosen by popularity. Each takes one step of training,
at a toy size, without dropout and on the `reference` target, and is compared with eager torch.
Their code is in `tests/zoo/`. The run used
{versions}.

| Outcome | `train_step` | `torch.compile` |
|---|--:|--:|
| Right, and wholly compiled | {count("right")} |
| Right, with parts left to torch | {count("in part")} |
| Refused | {count("refused")} |
| Wrong, or crashed | {count("wrong", "crashed")} |

*Right* covers the loss, every buffer, and each parameter's gradient and update. In float64, each is
within {judging.FLOAT64_TOLERANCE:.0e} of eager's by relative L2 norm. Where a model computes
a part in float32, as most of transformers' do, the bound is {judging.FLOAT32_FLOOR:.0e}, or
{judging.FLOAT32_MULTIPLE} times eager float32's own error if that is more.

Under `torch.compile`, a count of *products* is that of the differentiated matrix products,
convolutions and attentions that ran in torch. Dynamo gives up a whole function if it calls a
recurrent layer, or if its graph breaks within a loop.

`make test-zoo` fails if an outcome differs from this page, and `ARGS=--record` rewrites it.
`ARGS="-k 'llama and train_step'"` runs a part, and records only that part.

{tables}
"""
