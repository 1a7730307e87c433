"""Run all of ONNX's node tests on native kernels, and write the manual's table of operators.

python tests/support/onnx_node_table.py docs/onnx-operators.md
"""

import argparse
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import onnx
from onnx_node_cases import node_cases, refusal_of

HEAD = """\
# ONNX operators

Of the {total:,} node tests of onnx {version}, **{passed:,} pass** through
`pullback.onnx_backend` on the `{target}` target, at ONNX's own tolerances. The other {refused:,}
are refused, for the reasons below. None is answered wrongly. A test of an operator's expansion into
others counts for that operator. The two tests of the inverse DFT are held to numpy's float64
result, since their own has a float32 rounding error of 1.9e-7 where 0 is exact. As in ONNX's own
runner, bfloat16 results may be two roundings off.

This page is written by `python tests/support/onnx_node_table.py docs/onnx-operators.md`.

| Operator | Pass | Refused | Why |
|---|--:|--:|---|
"""


def operator_of(name):
    plain = node_cases().get(re.sub(r"_expanded(_ver\d+)?$", "", name), node_cases()[name])
    return plain.model.graph.node[0].op_type


def reason(refusal, operator):
    """In a few words."""
    if found := re.search(r"element type (\w+)|got a (\w+)_type", refusal):
        return (found[1] or found[2]).lower()
    if "random numbers" in refusal:
        return "random draws"
    lines = refusal.splitlines()
    first = lines[1].strip() if lines[1:] else refusal.partition(":")[0]
    if first.endswith(operator):
        return "not implemented"
    return f"needs {first}" if first.isalnum() else first.removeprefix(f"{operator} ")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    passed, refused, wrong = Counter(), defaultdict(list), []
    for name, case in node_cases().items():
        print(name, file=sys.stderr)
        operator = operator_of(name)
        try:
            refusal = refusal_of(case, options.target)
        except Exception as error:
            wrong.append(f"{name}: {error}")
            continue
        passed[operator] += refusal is None
        refused[operator] += [] if refusal is None else [reason(refusal, operator)]
    if wrong:
        sys.exit("\n".join([f"{len(wrong)} tests fail, so nothing was written:", *wrong]))
    rows = [
        f"| {name} | {passed[name]} | {len(why)} | {', '.join(sorted(set(why)))} |\n"
        for name, why in sorted(refused.items())
    ]
    head = HEAD.format(
        total=len(node_cases()),
        version=onnx.__version__,
        passed=passed.total(),
        refused=sum(map(len, refused.values())),
        target=options.target,
    )
    options.output.write_text(head + "".join(rows))


if __name__ == "__main__":
    main()
