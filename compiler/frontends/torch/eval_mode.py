"""A program that was exported in training mode, as far as its operators show that mode."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram

_IN_EVAL_MODE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}


def set_eval_mode(program: ExportedProgram) -> bool:
    """Turns dropout off, and norms to their running statistics. Returns whether any was not so."""
    has_changed = False
    modules = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
            continue
        names = [x.name for x in node.target._schema.arguments]
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if "norm" in node.target._schema.name and given.get("running_mean") is None:
            continue
        for name in filter(given.get, _IN_EVAL_MODE):
            has_changed = True
            if name in node.kwargs:
                node.update_kwarg(name, _IN_EVAL_MODE[name])
            else:
                node.update_arg(names.index(name), _IN_EVAL_MODE[name])
    return has_changed
