"""The command at the top of each ImageNet config gives the batch, rate and warm-up of the recipe's source."""

import re

import pytest

from launching import ROOT, TRAIN, python, succeed

EXAMPLES = 32768  # a whole number of each batch
# The first is from Goyal et al. 2017, and the others from models/official/resnet/lars_util.py of tensorflow/tpu.
PUBLISHED = {
    "imagenet_resnet50": (8192, 3.2, 5),
    "imagenet_resnet50_lars": (16384, 25, 5),
    "imagenet_resnet50_lars_32k": (32768, 32, 14),
}


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/imagenet_*")), ids=lambda path: path.stem)
def test_the_plan_is_the_published_one(config):
    batch, rate, warmup_epochs = PUBLISHED[config.stem]
    nodes, gpus = map(int, re.match(r"# sbatch -N (\d+) --gpus-per-node=(\d+) ", config.read_text()).groups())
    data = f"data={{name: synthetic, size: 8, examples: {EXAMPLES}, augment: []}}"
    plan = succeed(python(TRAIN, config, data, "--dry-run", "--ranks", nodes * gpus))
    assert f"global batch   {batch} =" in plan and f"learning rate  {rate}," in plan and "are 90 epochs" in plan
    assert f"warm-up        {warmup_epochs * EXAMPLES // batch} steps" in plan
