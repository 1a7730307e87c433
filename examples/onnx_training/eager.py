"""The loop of train.py in eager torch, on the model that the ONNX file was exported from."""

import torch
import torch.nn.functional as F
import transformers
from train import LR, MOMENTUM, fit, given_folder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class EagerTrainer:
    def __init__(self):
        self.encoder = transformers.AutoModel.from_pretrained(MODEL).eval()  # without dropout
        self.encoder.embeddings.requires_grad_(False)
        self.head = [torch.zeros(shape, requires_grad=True) for shape in ((5, 384), (5,))]
        self.optimizer = torch.optim.SGD([*self.encoder.parameters(), *self.head], LR, MOMENTUM)

    def forward(self, batch):
        inputs = {name: torch.tensor(x) for name, x in batch.items() if name != "target"}
        hidden, mask = self.encoder(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
        return F.linear((hidden * mask).sum(1) / mask.sum(1), *self.head)

    def step(self, batch):
        self.optimizer.zero_grad()
        (loss := F.cross_entropy(self.forward(batch), torch.tensor(batch["target"]))).backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def scores(self, batch):
        return self.forward(batch).numpy()


if __name__ == "__main__":
    folder = given_folder()
    fit(EagerTrainer(), folder)
