"""One training step of real models against eager torch. `make test-models` runs these.

Deep models amplify rounding, so the tight comparison is in float64. In float32 the gradient may be
a few times as far from the float64 one as eager's own is.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from compilations import compilations
from eager_training import eager_step
from torch import nn
from torch.utils import _pytree as pytree

import pullback as pb

pytestmark = pytest.mark.models

ERROR_MULTIPLE = 5
ERROR_FLOOR = 1e-4
TEXTS = ["The gradient flows backwards through every layer.", "So it does.", "And then it stops"]


class UNet(nn.Module):
    """It goes up once by a transposed convolution, and once by interpolation."""

    def __init__(self):
        super().__init__()
        widths = [(3, 16), (16, 32), (32, 64), (64, 32), (48, 16)]
        self.blocks = nn.ModuleList(self.block(*pair) for pair in widths)
        self.up, self.head = nn.ConvTranspose2d(64, 32, 2, 2), nn.Conv2d(16, 5, 1)

    @staticmethod
    def block(narrow, wide):
        return nn.Sequential(
            nn.Conv2d(narrow, wide, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(wide),
            nn.ReLU(inplace=True),
            nn.Conv2d(wide, wide, 3, padding=1),
            nn.InstanceNorm2d(wide, affine=True),
            nn.LeakyReLU(),
        )

    def forward(self, x):
        fine = self.blocks[0](x)
        coarse = self.blocks[1](F.max_pool2d(fine, 2))
        x = self.up(self.blocks[2](F.max_pool2d(coarse, 2)))
        x = self.blocks[3](torch.cat([x, coarse], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return self.head(self.blocks[4](torch.cat([x, fine], 1)))


def classifier(model):
    return model, F.cross_entropy, (torch.randn(3, 3, 64, 64), torch.randint(1000, (3,)))


def vit():
    model = torchvision.models.VisionTransformer(64, 8, 4, 3, 96, 192)
    nn.init.normal_(model.heads.head.weight)  # Its zeros would leave all else without a gradient.
    return classifier(model)


def unet():
    return UNet(), F.cross_entropy, (torch.randn(3, 3, 32, 48), torch.randint(5, (3, 32, 48)))


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    masks = {
        "mask": torch.ones(20, 20, dtype=torch.bool).triu(1),
        "src_key_padding_mask": torch.arange(20) >= torch.tensor([[20], [13], [7]]),
        "is_causal": True,
    }
    model = nn.TransformerEncoder(layer, 3, nn.LayerNorm(64))
    return model, F.mse_loss, (torch.randn(3, 20, 64), masks, torch.randn(3, 20, 64))


def tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encoded = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def distilgpt2():
    def next_token_loss(output, labels):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    inputs = tokens(name := "distilbert/distilgpt2")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        next_token_loss,
        (inputs, labels),
    )


def distilbert():
    inputs = tokens(name := "distilbert/distilbert-base-uncased")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, lambda out, y: F.cross_entropy(out.logits, y), (inputs, torch.tensor([1, 0, 1]))


MODELS = {
    "mobilenet_v2": lambda: classifier(torchvision.models.mobilenet_v2()),
    "efficientnet_b0": lambda: classifier(torchvision.models.efficientnet_b0()),
    "convnext_tiny": lambda: classifier(torchvision.models.convnext_tiny(layer_scale=0.5)),
    "vit": vit,
    "unet": unet,
    "encoder": encoder,
    "distilgpt2": distilgpt2,
    "distilbert": distilbert,
}


def without_randomness(model):
    for module in model.modules():
        if isinstance(module, nn.Dropout | torchvision.ops.StochasticDepth):
            module.p = 0.0
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    return model


def after_one_step(model, loss_fn, batch, dtype, compiled):
    """The loss, the gradients and the model's state."""
    model = copy.deepcopy(model).to(dtype)
    batch = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in batch]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if compiled:
        loss = pb.train_step(model, loss_fn, optimizer, batch)(*batch)
    else:
        loss = eager_step(model, loss_fn, optimizer, batch)
    # After one step, the momentum is the gradient.
    grads = {name: optimizer.state[x]["momentum_buffer"] for name, x in model.named_parameters()}
    return loss, grads, model.state_dict()


def distance(grads, exact):
    errors = torch.stack([(grads[name] - g).norm() for name, g in exact.items()])
    return float(errors.norm() / torch.stack([g.norm() for g in exact.values()]).norm())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_one_step_matches_eager(name, dtype):
    torch.manual_seed(0)
    model, loss_fn, batch = MODELS[name]()
    problem = without_randomness(model.train()), loss_fn, batch
    exact = after_one_step(*problem, torch.float64, compiled=False)
    ours = after_one_step(*problem, dtype, compiled=True)
    error = distance(ours[1], exact[1])
    if dtype == torch.float64:
        print(f"{name}: the float64 gradient is off by {error:.1e}")
        torch.testing.assert_close(ours, exact, rtol=1e-7, atol=1e-9, check_stride=False)
    else:
        usual = distance(after_one_step(*problem, dtype, compiled=False)[1], exact[1])
        print(f"{name}: the float32 gradient is off by {error:.1e}, and eager's by {usual:.1e}")
        assert error <= max(ERROR_MULTIPLE * usual, ERROR_FLOOR)
        assert ours[0].item() == pytest.approx(exact[0].item(), rel=1e-4)


@pytest.mark.parametrize("name", ["efficientnet_b0", "encoder", "distilgpt2"])
def test_with_dropout_and_a_smaller_last_batch(name):
    torch.manual_seed(0)
    model, loss_fn, batch = MODELS[name]()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0)
    step = pb.train_step(model, loss_fn, optimizer, batch)
    smaller = pytree.tree_map_only(torch.Tensor, lambda x: x[:2] if len(x) == 3 else x, batch)
    with compilations() as programs:
        torch.manual_seed(1)
        first, second = step(*smaller), step(*smaller)
        torch.manual_seed(1)
        assert step(*smaller) == first != second
    assert not programs
