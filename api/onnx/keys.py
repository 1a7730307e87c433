"""An ONNX graph has no runner to draw its secrets, so its caller gives the key."""

from __future__ import annotations

from pullback import ops
from pullback.backends.runtime.interface import PRIVATE_STEPS
from pullback.compiler.training.model import RANDOM_KEY, Model, Variable
from pullback.compiler.training.noise import fresh_key, subkey
from pullback.compiler.training.step import NOISE_KEY
from pullback.ir import as_tensor, placeholder
from pullback.ir.types import INT64

_REST = "privacy/key_rest"


def with_given_key(model: Model) -> Model:
    """A private model whose key is `random_key` and then `random_key_rest`, by default random.

    A noisy step goes on counting in its state, so that one key never gives the same noise twice.
    """
    if model.privacy is None:
        return model
    first = placeholder("random_key", (), INT64)
    rest = Variable.of("random_key_rest", fresh_key()[1:])
    key, steps = ops.concat([first[None], rest.tensor]), model.state[PRIVATE_STEPS]
    is_counting = bool(model.hyperparameters and model.privacy.noise_multiplier)
    step = steps.tensor if is_counting else as_tensor(0, INT64)
    given = {RANDOM_KEY: subkey(key, step), NOISE_KEY: key, PRIVATE_STEPS: step}
    model = model.substituting({name: x for name, x in given.items() if name in model.state})
    if is_counting:
        model = model.holding({PRIVATE_STEPS: steps}, {PRIVATE_STEPS: step + 1})
    if first.node not in model.graph.nodes:
        return model
    return model.holding({_REST: rest}).drawing_from(first)
