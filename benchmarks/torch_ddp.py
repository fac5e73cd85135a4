"""A peer: PyTorch's DistributedDataParallel, with channels last, fused AdamW and gradients as bucket views.

The option `compiled` adds torch.compile.
"""

import itertools
import math
import os
import random

import numpy as np
import torch
from PIL import Image
from torch import distributed
from torch.nn import functional

import torch_models
import unseen_torch_models
import workloads

trial = workloads.Trial.from_command_line()
workload = trial.workload
has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
distributed.init_process_group("nccl" if has_gpu else "gloo")


def resized_crop(path):
    image = Image.open(path).convert("RGB")
    box = (0, 0, *image.size)
    for _ in range(10):
        length, stretch = (
            math.sqrt(math.prod(image.size) * random.uniform(0.08, 1)),
            (4 / 3) ** random.uniform(-0.5, 0.5),
        )
        width, height = length * stretch, length / stretch
        if width <= image.width and height <= image.height:
            left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
            box = (left, top, left + width, top + height)
            break
    return np.asarray(image.resize(workload.shape[:2], Image.Resampling.BILINEAR, box))


def prepare(x):
    if "resized_crop" in workload.augment:
        x = resized_crop(x)
    if "crop" in workload.augment:
        top, left = random.randrange(9), random.randrange(9)
        x = x[top : top + workload.shape[0], left : left + workload.shape[1]]
    return x[:, ::-1] if random.random() < 0.5 else x


def batches():
    """In this process: every core has a rank on it, so a DataLoader's workers would only add copies."""
    inputs, targets = workloads.read_data(workload, trial.data)
    if "crop" in workload.augment:
        inputs = np.pad(inputs, [(0, 0), (4, 4), (4, 4), (0, 0)])
    for epoch in itertools.count():
        mine = np.random.RandomState(epoch).permutation(len(inputs))[
            distributed.get_rank() :: distributed.get_world_size()
        ]
        for rows in mine[: len(mine) // workload.batch * workload.batch].reshape(-1, workload.batch):
            x = torch.from_numpy(np.stack([prepare(x) for x in inputs[rows]]) if workload.augment else inputs[rows])
            x = x.to(device)
            yield (
                x.permute(0, 3, 1, 2) / 255 if x.dtype == torch.uint8 else x,
                torch.from_numpy(targets[rows]).to(device),
            )


models = unseen_torch_models if trial.name in workloads.UNSEEN else torch_models
model = getattr(models, trial.name)(workload.classes).to(device, memory_format=torch.channels_last)
model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
groups = [
    {"params": [p for p in model.parameters() if (p.ndim > 1) == bool(decay)], "weight_decay": decay}
    for decay in (workloads.WEIGHT_DECAY, 0.0)
]
optimizer = torch.optim.AdamW(groups, workloads.LEARNING_RATE, fused=True)
half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(trial.precision)
scaler = torch.amp.GradScaler(device.type, enabled=trial.precision == "fp16")
stream, taken = batches(), itertools.count()
is_compiled = "compiled" in trial.options
if is_compiled:
    model = torch.compile(model)


def step():
    if is_compiled and next(taken) == workloads.WARM_UP_STEPS:
        torch.compiler.set_stance("fail_on_recompile")  # no figure is better than one with compilation in it
    x, y = next(stream)
    with torch.autocast(device.type, half, enabled=half is not None):
        loss = functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    loss.item()


trial.time(step, distributed.get_rank(), distributed.get_world_size())
distributed.destroy_process_group()
