"""The models of unseen_models.py in PyTorch, layer for layer."""

import torch
from torch import nn
from torch.nn import functional

from torch_models import classifier, normed


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Added(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Joined(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], dim=1)


def transposed():
    return Apply(lambda x: x.transpose(1, 2))


def patches(width):
    return nn.Conv2d(3, width, 4, 4), Apply(lambda x: x.flatten(2).transpose(1, 2))


def convnet(classes):
    stages = []
    for inputs, width in ((3, 24), (24, 48), (48, 96)):
        stages += [normed(inputs, width, 3), nn.ReLU(True), normed(width, width, 3), nn.ReLU(True), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(4 * 4 * 96, 200), nn.ReLU(True), nn.Dropout(0.3), nn.Linear(200, classes)]
    return nn.Sequential(*stages, *head)


def densenet(classes, growth=12):
    def convolved(inputs, width, kernel):
        return nn.BatchNorm2d(inputs), nn.ReLU(True), nn.Conv2d(inputs, width, kernel, padding=kernel // 2, bias=False)

    width = 2 * growth
    stack = [nn.Conv2d(3, width, 3, padding=1, bias=False)]
    for stage in range(3):
        if stage:
            stack += [*convolved(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(6):
            stack.append(Joined(*convolved(width, 4 * growth, 1), *convolved(4 * growth, growth, 3)))
            width += growth
    return nn.Sequential(*stack, nn.BatchNorm2d(width), nn.ReLU(True), *classifier(width, classes))


def unet(classes):
    def block(inputs, width):
        for channels in (inputs, width):
            yield from (nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU())

    def level(inputs, width, below, *inner):
        skipped = Joined(nn.MaxPool2d(2), *inner, nn.ConvTranspose2d(below, width, 2, 2))
        return *block(inputs, width), skipped, *block(2 * width, width)

    return nn.Sequential(*level(3, 40, 80, *level(40, 80, 120, *block(80, 120))), *classifier(40, classes))


def mixer(classes, width=200, tokens=64):
    def mixed(size, hidden):
        return nn.Linear(size, hidden), nn.GELU(), nn.Linear(hidden, size)

    stack = [*patches(width)]
    for _ in range(4):
        stack.append(Added(nn.LayerNorm(width), transposed(), *mixed(tokens, width // 2), transposed()))
        stack.append(Added(nn.LayerNorm(width), *mixed(width, 4 * width)))
    return nn.Sequential(*stack, nn.LayerNorm(width), Apply(lambda x: x.mean(1)), nn.Linear(width, classes))


class GlobalResponseNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        size = (x.square().sum((1, 2), keepdim=True) + 1e-6).sqrt()
        # Autocast would leave these weights in fp32, and so widen the whole activation.
        return x + torch.addcmul(self.beta.to(x.dtype), self.gamma.to(x.dtype), x * (size / size.mean(-1, True)))


def convnext(classes):
    def by_pixel(*stack):
        return Apply(lambda x: x.permute(0, 2, 3, 1)), *stack, Apply(lambda x: x.permute(0, 3, 1, 2))

    stack = [nn.Conv2d(3, 40, 4, 4), *by_pixel(nn.LayerNorm(40))]
    for inputs, width, depth in ((40, 40, 2), (40, 80, 2), (80, 160, 4)):
        if width != inputs:
            stack += [*by_pixel(nn.LayerNorm(inputs)), nn.Conv2d(inputs, width, 2, 2)]
        for _ in range(depth):
            wide = [nn.Linear(width, 4 * width), nn.GELU(), GlobalResponseNorm(4 * width), nn.Linear(4 * width, width)]
            depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
            stack.append(Added(depthwise, *by_pixel(nn.LayerNorm(width), *wide)))
    return nn.Sequential(*stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(160), nn.Linear(160, classes))


class GatedGraphConvolution(nn.Module):
    def __init__(self, width, side=8):
        super().__init__()
        grid = torch.arange(side * side).reshape(side, side)
        shifts = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]
        self.register_buffer("neighbours", torch.stack([grid.roll(shift, (0, 1)) for shift in shifts], -1).flatten())
        self.project, self.norm = nn.Linear(width, 4 * width), nn.BatchNorm1d(width)

    def gathered(self, x):
        return x.index_select(1, self.neighbours).unflatten(1, (-1, 8))

    def forward(self, x):
        own, message, query, key = self.project(x).chunk(4, -1)
        gates = (query.unsqueeze(2) + self.gathered(key)).sigmoid()
        updated = own + (gates * self.gathered(message)).sum(2) / (gates.sum(2) + 1e-6)
        return x + self.norm(updated.flatten(0, 1)).relu_().view_as(x)


def graphnet(classes, width=70):
    head = [Apply(lambda x: x.mean(1)), nn.Linear(width, width // 2), nn.ReLU(True), nn.Linear(width // 2, classes)]
    return nn.Sequential(*patches(width), *(GatedGraphConvolution(width) for _ in range(4)), *head)


class WaveNet(nn.Module):
    def __init__(self, classes, width=100, depth=8):
        super().__init__()
        self.tokens = nn.Embedding(classes, width)
        self.dilated = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=2**level) for level in range(depth))
        self.skips = nn.ModuleList(nn.Conv1d(width, 2 * width, 1) for _ in range(depth))
        self.residuals = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(depth - 1))
        self.head = nn.Sequential(
            nn.ReLU(True), nn.Conv1d(2 * width, 2 * width, 1), nn.ReLU(True), nn.Conv1d(2 * width, classes, 1)
        )

    def forward(self, x):
        x, total = embedded(self.tokens, x).transpose(1, 2), 0
        for level, (dilated, skip) in enumerate(zip(self.dilated, self.skips, strict=True)):
            signal, gate = dilated(functional.pad(x, (2**level, 0))).chunk(2, 1)
            gated = signal.tanh() * gate.sigmoid()
            total = total + skip(gated)
            if level < len(self.residuals):
                x = x + self.residuals[level](gated)
        return self.head(total).transpose(1, 2)


def embedded(table, x):
    """In autocast's precision, as Keras has it. Otherwise the residual stream would stay in fp32."""
    is_mixed = torch.is_autocast_enabled(x.device.type)
    return table(x).to(torch.get_autocast_dtype(x.device.type)) if is_mixed else table(x)


class Conformer(nn.Module):
    def __init__(self, classes, width=144, heads=4):
        super().__init__()

        def branch(*stack):
            return Added(nn.LayerNorm(width), *stack, nn.Dropout(0.1))

        def feed_forward():
            wide = [nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)]
            return branch(*wide, Apply(lambda x: 0.5 * x))

        def attend(x):
            by_head = x.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)

        def block():
            attention = branch(nn.Linear(width, 3 * width), Apply(attend), nn.Linear(width, width))
            along = [nn.Conv1d(width, width, 15, padding=7, groups=width), nn.BatchNorm1d(width), nn.SiLU()]
            gated = [nn.Linear(width, 2 * width), nn.GLU()]
            convolution = branch(*gated, transposed(), *along, transposed(), nn.Linear(width, width))
            return nn.Sequential(feed_forward(), attention, convolution, feed_forward(), nn.LayerNorm(width))

        self.tokens = nn.Embedding(classes, width)
        self.blocks = nn.Sequential(*(block() for _ in range(3)), nn.Linear(width, classes))

    def forward(self, x):
        return self.blocks(embedded(self.tokens, x))


wavenet, conformer = WaveNet, Conformer
