"""Users' own models, as the tests plug them in."""

import torch
from torch import nn

import detfit


class Convs(nn.Module):
    channels, strides, mean, std = (8, 12), (4, 8), (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)

    def __init__(self, spare=False, dropout=0.0, wrong=False, parallel=False, nondeterministic=False):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(dropout))
        self.second = nn.Conv2d(8, 10 if wrong else 12, 2, 2)
        self.spare = nn.Linear(2, 2) if spare else None
        self.stages, self.nondeterministic = [self.first, self.second], nondeterministic
        if parallel:
            self.second = nn.DataParallel(self.second)

    def forward(self, pixels):
        if self.nondeterministic:
            torch.zeros(2).put_(torch.tensor([0]), torch.tensor([1.0]))
        first = self.first(pixels)
        return [first, self.second(first)]


class Branching(detfit.Detector):
    """Uses `rare` only for images without objects, so in most steps some ranks use it and others do not."""

    def __init__(self):
        super().__init__()
        self.common, self.rare = nn.Linear(3, 1), nn.Linear(3, 1)

    def losses(self, batch):
        colours = batch.images.float().mean(dim=(2, 3)) / 255
        layers = [self.common if len(target) else self.rare for target in batch.targets]
        return {"fit": torch.cat([(layer(colour) - 1).square() for layer, colour in zip(layers, colours, strict=True)])}

    def predict(self, batch):
        nothing = batch.images.new_zeros((0, 4), dtype=torch.float32)
        return [detfit.Instances(nothing, nothing[:, 0].long(), scores=nothing[:, 0]) for _ in batch.sizes]
