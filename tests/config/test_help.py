"""`--help` lists the config's keys."""

from pathlib import Path

import pydantic
import pytest

from distamp import DistampError
from distamp.config import Config, load_config, parse_command_line, schema
from distamp.config.fields import Section
from launching import ROOT


class Fork(Config):
    temperature: float = pydantic.Field(2.0, description="softens 100% of the teacher's logits")


def test_every_key_is_listed_with_its_meaning(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--help"])
    with pytest.raises(SystemExit):
        parse_command_line(Path("none.yaml"), Fork)
    lines = capsys.readouterr().out.splitlines()
    sections = [each for each in vars(schema).values() if isinstance(each, type) and issubclass(each, Section)]
    for section in [*sections, Fork]:
        for name, field in section.model_fields.items():
            if name != "name":
                assert field.description, f"{section.__name__}.{name} has no meaning"
                assert any((field.alias or name) in line and field.description in line for line in lines)
    assert ["batch.per_rank=64", "examples"] in [line.split()[:2] for line in lines]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("init_from={path: a, head: neww}", "init_from.head should be 'kept' or 'new', not 'neww'; did you mean new"),
        ("init_from.head=new", "init_from.path is missing"),
        ("init_from=[a]", "init_from should be a valid string"),
        ("optimizer.groups=[{match: '('}]", "optimizer.groups.0.match should be a regular expression"),
    ],
)
def test_a_wrong_key_for_fine_tuning_is_named(override, message):
    with pytest.raises(DistampError, match=message):
        load_config(ROOT / "configs/quickstart.yaml", [override])
