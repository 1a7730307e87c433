"""One small model of each kind, with a way to draw its batches."""

import torch
from eager_training import Formula, normal, weight
from torch import nn
from torch.nn import functional
from torchvision.ops import DeformConv2d

CLASSES = 9


def cnn():
    layers = [nn.Conv2d(3, 10, 3, padding=1), nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(10, 12, 3, stride=2), nn.Flatten(), nn.Linear(12, CLASSES)]
    return nn.Sequential(*layers), lambda n: normal(n, 3, 8, 8)


def sampler():
    def forward(self, x):
        theta = self.theta.expand(x.shape[0], 2, 3)
        grid = functional.affine_grid(theta, (x.shape[0], 8, 4, 4), align_corners=False)
        x = functional.grid_sample(self.stem(x), grid, align_corners=False)
        return self.deformable(x, self.offsets(x)).mean((2, 3))

    convolutions = {"stem": nn.Conv2d(2, 8, 1), "offsets": nn.Conv2d(8, 18, 3)}
    model = Formula(
        forward, theta=weight(2, 3), deformable=DeformConv2d(8, CLASSES, 3), **convolutions
    )
    return model, lambda n: normal(n, 2, 5, 6)


def embedding():
    def forward(self, tokens):
        return self.head(self.table(tokens).sum(1).tanh())

    model = Formula(forward, table=nn.Embedding(11, 20), head=nn.Linear(20, CLASSES))
    return model, lambda n: torch.randint(11, (n, 7))


def transformer():
    def forward(self, x):
        return self.head(self.layer(x).mean(1))

    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)
    return Formula(forward, layer=layer, head=nn.Linear(16, CLASSES)), lambda n: normal(n, 9, 16)


MODELS = [cnn, sampler, embedding, transformer]


def batch_of(draw, n):
    return draw(n), torch.randint(CLASSES, (n,))
