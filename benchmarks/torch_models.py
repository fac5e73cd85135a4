"""The tuned workloads' models in PyTorch, layer for layer."""

import torch
from torch import nn
from torch.nn import functional


def mlp(classes):
    hidden = [nn.Linear(784, 1024), nn.ReLU(True), nn.Linear(1024, 1024), nn.ReLU(True)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(1024, classes))


def cnn(classes):
    def stage(inputs, width):
        return nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.ReLU(True)

    head = [nn.Flatten(), nn.Linear(7 * 7 * 64, 128), nn.ReLU(True), nn.Linear(128, classes)]
    return nn.Sequential(*stage(1, 32), *stage(32, 64), *head)


def normed(inputs, width, kernel, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(width))


class Residual(nn.Module):
    def __init__(self, shortcut, *branch):
        super().__init__()
        self.shortcut, self.branch = shortcut, nn.Sequential(*branch)

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def classifier(width, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)


def widened(x):
    return functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))


def resnet20(classes):
    blocks, inputs = [], 16
    for width in [16] * 3 + [32] * 3 + [64] * 3:
        branch = [normed(inputs, width, 3, width // inputs), nn.ReLU(True), normed(width, width, 3)]
        blocks.append(Residual(nn.Identity() if width == inputs else widened, *branch))
        inputs = width
    return nn.Sequential(normed(3, 16, 3), nn.ReLU(True), *blocks, *classifier(64, classes))


def resnet50(classes):
    blocks, inputs = [], 64
    for width in [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3:
        stride = 2 if inputs == 2 * width else 1
        shortcut = nn.Identity() if inputs == 4 * width else normed(inputs, 4 * width, 1, stride)
        narrow = [normed(inputs, width, 1), nn.ReLU(True), normed(width, width, 3, stride), nn.ReLU(True)]
        blocks.append(Residual(shortcut, *narrow, normed(width, 4 * width, 1)))
        inputs = 4 * width
    stem = [normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *blocks, *classifier(2048, classes))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.before, self.after = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        wide = [nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)]
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        by_head = self.before(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.after(functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Gpt(nn.Module):
    def __init__(self, classes, context=128, depth=4, width=256, heads=4):
        super().__init__()
        self.tokens, self.positions = (nn.Parameter(0.02 * torch.randn(rows, width)) for rows in (classes, context))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, x):
        return functional.linear(self.blocks(functional.embedding(x, self.tokens) + self.positions), self.tokens)


gpt = Gpt


def tiny(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(True), nn.Linear(64, classes))


class Lstm(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.tokens, self.head = nn.Embedding(classes, 128), nn.Linear(256, classes)
        self.recurrent = nn.LSTM(128, 256, batch_first=True)

    def forward(self, x):
        return self.head(self.recurrent(self.tokens(x))[0])


lstm = Lstm
