"""Downloads the presets of configs/finetune_*.yaml from huggingface.co, and checks each one's first update."""

from pathlib import Path

from launching import python, succeed


def test_the_first_update_of_each_equals_plain_keras():
    on_ranks = Path(__file__).with_name("published_presets.py")
    output = succeed(
        python("-m", "pytest", "-x", "-q", "-s", "-p", "no:cacheprovider", on_ranks, ranks=2), timeout=1800
    )
    print(*(line for line in output.splitlines() if "off by" in line), sep="\n")
    assert output.count("3 passed") == 2
