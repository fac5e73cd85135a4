import codecs
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distamp import DistampError
from distamp.config import load_config, yaml_dialect
from distamp.config.durations import parse_duration
from launching import ROOT

DATA = "data: {name: synthetic}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "my.yaml", overrides)

    return load


def test_the_defaults_are_the_documented_ones(load):
    manual = (ROOT / "docs/config.md").read_text()
    assert load(manual.split("```yaml\n")[1].split("```")[0]) == load("data: {path: arrays.npz}")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_a_resolved_config_reads_back_the_same(load, path):
    config = load_config(path, ["run_dir='1e3'", "schedule.name=step", "hooks=[{name: 'a:b', eps: 1e-8, tag: '007'}]"])
    assert load(yaml_dialect.dump(config.model_dump(by_alias=True))) == config


def test_exponents_are_numbers_everywhere(load):
    config = load(DATA + "optimizer: {lr: 1e-3}\nmodel: {name: 'a:b', eps: 1E5}", "optimizer.weight_decay=5e-4")
    assert (config.optimizer.lr, config.optimizer.weight_decay, config.model.options()) == (0.001, 0.0005, {"eps": 1e5})


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("0.5", '"0.5"').replace("10\n", "010\n"),
        lambda text: text.replace("2 epochs", "2 Epoch"),
        lambda text: f"---\n{text}batch:\n  # per_rank: 3\n",
    ],
)
def test_a_file_as_people_save_it(load, save):
    text = DATA + "seed: 10\noptimizer:\n  lr: 0.5  # é\ntrain: {duration: 2 epochs}\n"
    assert load(save(text)) == load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimiser: {}", "my.yaml: optimiser is an unknown key; did you mean optimizer"),
        ("optimizer: {momentun: 0.9}", "my.yaml: optimizer.momentun is an unknown key; did you mean momentum"),
        ("optimizer: {name: adamw, momentum: 0.9}", "optimizer.momentum is an unknown key"),
        ("batch: {Global: 8}", r"batch.Global is an unknown key; did you mean global\?"),
        ("batch: {1: 8}", "batch.1 is an unknown key"),
        ("batch:\n  per_rank: 1\n  per_rank: 2", "my.yaml, line 4: batch.per_rank is repeated from line 3"),
        ("batch: {per_rank: 0}", "my.yaml: batch.per_rank should be greater than or equal to 1, not 0"),
        ("batch: {per_rank: 1.5}", "batch.per_rank should be a valid integer"),
        ("batch: {per_rank: true}", "batch.per_rank should be a number"),
        ("batch: 64", "batch should be a mapping"),
        ("model: cnn", r"model should be a mapping, such as \{name: cnn\}"),
        ("model: {name: resnet-20}", "model.name 'resnet-20' is no built-in .* did you mean resnet20"),
        ("optimizer: {lr: .inf}", "optimizer.lr should be a finite number"),
        ("optimizer: {lr: -1}", "optimizer.lr should be greater than or equal to 0"),
        ("optimizer: {name: 'a:b'}", "optimizer needs scaling"),
        ("train: {duration: 5}", r"train.duration should be a number and a unit \(epochs, steps\)"),
        ("train: {duration: 0 steps}", "train.duration should be more than zero"),
        ("schedule: {warmup: 120%}", "schedule.warmup should be at most 100%"),
        ("precision: {mode: fp61}", "precision.mode should be .* not 'fp61'; did you mean fp16"),
        ("precision: {loss_scale: 0}", "precision.loss_scale should be dynamic or a positive number"),
        ("hooks: [{stddev: 1}]", "hooks.0.name"),
        ("seed: [1", "my.yaml, line 2"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("base: gone.yaml", "my.yaml: base: cannot read .*gone.yaml"),
        ("base: my.yaml", "bases form a loop"),
        ("seed: " + "[" * 5000, "nested more than 20"),
        ("seed: &a [*a]", "nested more than 20"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)), "more than 10000"),
        ("#" * 200_000, "at most 100,000 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_file_and_key(load, text, message):
    with pytest.raises(DistampError, match=message):
        load(DATA + text)


def test_bases_and_overrides_stack_and_errors_name_the_layer(load, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/a.yaml").write_text(DATA + "optimizer: {lr: 0.3, momentum: 0.5}\nmodel: {hidden: 5}")
    (tmp_path / "shared/b.yaml").write_text("base: a.yaml\nseed: 4\nbatch: {per_rank: x}")
    with pytest.raises(DistampError, match=r"b\.yaml: batch\.per_rank"):
        load("base: shared/b.yaml\nbatch: {accumulate: 2}")
    with pytest.raises(DistampError, match="command line: seed"):
        load("base: shared/a.yaml", "seed=x")
    with pytest.raises(DistampError, match="command line: seed is repeated"):
        load(DATA, "seed=1", "seed=2")
    config = load("base: shared/b.yaml", "batch.per_rank=3", "optimizer.name=adamw", "model.name=mlp")
    assert (config.seed, config.batch.per_rank, config.optimizer.lr, config.model.hidden) == (4, 3, 0.3, [1024, 1024])


@pytest.mark.parametrize(
    "text", ["runs/a #1", "a: b", "007", "123", "2027-01-02", "$HOME/*", "läuft=1", "~/x", "=", "<<"]
)
def test_text_on_the_command_line_stays_text(load, text):
    assert load(DATA, f"run_dir={text}").run_dir == text


@given(st.text("abc:{}[],-&*!#'\"\n \t01.e%", max_size=40))
def test_any_text_parses_or_gets_a_plain_error(text):
    try:
        value = yaml_dialect.parse(text, "origin")
    except DistampError as error:
        assert str(error).startswith("origin")
    else:
        assert yaml_dialect.parse(yaml_dialect.dump({"key": value}), "dump") == {"key": value}


@given(st.decimals(Decimal("0.001"), 100, places=3), st.sampled_from(["steps", "epochs", "%", "minutes"]))
def test_a_duration_survives_its_own_text(amount, unit):
    duration = parse_duration(f"{amount}{unit}", ("steps", "epochs", "%", "minutes"))
    assert (duration.amount, duration.unit) == (amount, unit)
    assert parse_duration(str(duration), (unit,)) == duration
