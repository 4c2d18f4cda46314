import re
import runpy
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pytest

from onecard.config.files import presets
from onecard.config.schema import Config, OptimConfig
from onecard.config.typed import key_types
from onecard.messages import UserError
from onecard.trainer.setup import prepare, read_config, set_up
from tests.helpers import ROOT, finish, start
from tests.standin import CONFIG


def config_of(name, *overrides, purpose="plan"):
    return prepare(name, overrides, purpose).config


@pytest.mark.parametrize("name", presets())
def test_a_preset_opens_with_its_command_and_departs_from_nothing(name):
    assert presets()[name].read_text(encoding="utf-8").startswith(f"# python train.py --config {name}.yaml")
    assert prepare(name, [], "plan").layers.departures() == []


@pytest.mark.parametrize("name", presets())
def test_every_key_is_documented(name):
    docs = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [key for key in key_types(type(config_of(name))) if f"`{key}`" not in docs] == []


@pytest.mark.parametrize(
    "name", ["psmnet_1gpu", "psmnet_1gpu.yaml", "configs/psmnet_1gpu.yaml", str(ROOT / "configs" / "psmnet_1gpu")]
)
def test_a_preset_is_found_from_any_folder(name):
    assert config_of(name).batch.size == 12


def test_numbers_are_decimal_and_may_have_an_exponent():
    Path("mine.yaml").write_text("base: psmnet_1gpu\noptim: {milestones: [010, 020, 100]}\nbatch: {size: 6.0}\n")
    config = config_of("mine.yaml", "seed=010", "train.max_steps=1e4")
    found = config.optim.milestones, config.batch.size, config.seed, config.train.max_steps
    assert found == ([10, 20, 100], 6, 10, 10_000)


def test_overrides_are_typed():
    config = config_of(
        "psmnet_1gpu", "optim.lr=1e-4", "data.crop=[256, 256]", "out=007", "data.resize=2", "memory.card=8"
    )
    assert (config.optim.lr, config.data.crop, config.out, config.data.resize, config.memory.card) == (
        1e-4,
        [256, 256],
        "007",
        2,
        "8",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch.sise=3", "Did you mean batch.size?"),
        ("lr=0.1", "Did you mean optim.lr?"),
        ("train.lr=0.1", "Did you mean optim.lr?"),
        ("batch=3", "It is a section"),
        ("batch.size=many", "batch.size=many in the command line is not valid: it must be a whole number"),
        ("batch.size=0", "1 or more"),
        ("batch.size", "key=value"),
        ("memory.precision=half", "one of auto, fp32, bf16"),
        ("data.crop=[256,", "without spaces"),
        ("data.crop=256", "a list"),
        ("data.crop=[[256],256]", "a list"),
        ("data.crop=[250,512]", "multiples of 16"),
        ("model.max_disparity=100", "multiple of 16"),
        ("data.name=kitti", "kitti2015"),
        ("data.root=nowhere", "data.root=nowhere is not a folder"),
        ("data.root=~no-such-user/data", "is not a folder"),
        ("out=${nothing}", "plain value"),
        ("weights=absent.pt", "no file absent.pt"),
    ],
)
def test_a_mistake_names_the_key_and_the_remedy(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config_of("psmnet_1gpu", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: psmnet_1gpu\nbatch:\n  replica: 2", r"batch\.replica in .*mine\.yaml\. Did you mean batch\.replicas"),
        ("base: psmnet_1gpu\nbatch: [", "mine.yaml is not valid YAML"),
        ("base: psmnet_1gpu\nbatch.size: 2\nbatch: {size: 4}", r"mine\.yaml sets batch\.size twice"),
        ("base: psmnet_1gpu\nbatch:\n\tsize: 2", "no tabs"),
        ("base: psmnet_1gpu\ntrain: {max_hours: 1:30}", r"max_hours=1:30 in .*mine\.yaml is not valid"),
        ("base: psmnet_1gpu\ntrain: {max_steps: 10.000}", r"max_steps=10\.000 in .*mine\.yaml is not valid"),
        ("batch: {size: 2}", "names no task"),
        ("", "names no task"),
        ("3", "mine.yaml"),
        ("- a", "key: value"),
        ("task: psm", "The tasks are"),
        ("base: mine", "leads back"),
        ("base: psmnet", "Did you mean psmnet_1gpu"),
    ],
)
def test_a_mistake_in_a_file_names_it(text, message):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        config_of("mine")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_builds_on_a_preset(encoding):
    Path("mine.yaml").write_bytes(
        "# é\r\nbase: psmnet_kitti2015_1gpu\r\nmemory:\r\noptim:\r\n  lr: 1e-4\r\n".encode(encoding)
    )
    setup = prepare("mine.yaml", ["train.save_every=5", "memory.card=4GB"], "plan")
    assert setup.config.train.epochs == 300
    assert setup.layers.departures() == ["optim.lr=0.0001 (published: 0.001)"]


def test_without_data_training_takes_the_sample_and_explicit_settings_still_win():
    setup = prepare("psmnet_1gpu", ["batch.size=12"], "train")
    assert (setup.config.data.name, setup.layers.name) == ("sample", "psmnet_1gpu_sample")
    assert (setup.config.model.max_disparity, setup.config.batch.size) == (48, 12)
    assert "datasets" in setup.missing_data


def test_a_run_on_the_sample_resumes_with_the_settings_that_it_began_with():
    then = config_of("psmnet_1gpu", "model.max_disparity=96", "data.resize=null", "train.epochs=7", purpose="train")
    layers, _ = read_config("psmnet_1gpu", ["train.epochs=9"], "train")
    config = set_up(layers, "train", checkpoint={"config": asdict(then)}).config
    assert (config.model.max_disparity, config.data.resize, config.train.epochs) == (96, None, 9)


def test_in_an_edited_copy_of_a_preset_only_the_edits_are_explicit():
    Path("copy.yaml").write_text(presets()["psmnet_1gpu"].read_text().replace("size: 12", "size: 6"))
    config = config_of("copy", purpose="train")
    assert (config.model.max_disparity, config.batch.size) == (48, 6)


def test_the_sample_never_stands_in_for_data_that_was_asked_for():
    with pytest.raises(UserError, match="no kitti2015 data"):
        config_of("psmnet_1gpu", "data.name=kitti2015", purpose="train")
    Path("datasets/sceneflow").mkdir(parents=True)
    assert config_of("psmnet_1gpu", purpose="train").data.name == "sceneflow"


def test_train_py_exits_with_status_2_and_no_traceback():
    process = start(ROOT / "train.py", "--config", "psmnet_1gpu.yaml", "batch.sise=2", PYTHONPATH="")
    assert process.communicate()[0] == "Error: Unknown key batch.sise in the command line. Did you mean batch.size?\n"
    assert process.returncode == 2


def test_help_does_not_import_torch():
    finish(start("-c", "import sys, onecard.cli; assert 'torch' not in sys.modules"))


def test_a_config_beyond_the_limits_is_refused():
    Path("long.yaml").write_text("base: psmnet_1gpu\n" + "#" * 2**20)
    nested = "".join(f"k{i + 1}: &k{i + 1} [{', '.join([f'*k{i}'] * 9)}]\n" for i in range(9))
    Path("nested.yaml").write_text(f"base: psmnet_1gpu\nk0: &k0 1\n{nested}")
    for name, message in (("long", "larger than 1 MiB"), ("nested", r"nested\.yaml")):
        with pytest.raises(UserError, match=message):
            config_of(name)


def test_an_edited_copy_of_train_py_runs_its_own_loop(capsys, monkeypatch):
    Path("copy.py").write_text((ROOT / "train.py").read_text().replace("Done. The weights", "Mine is done"))
    monkeypatch.setattr(sys, "argv", ["copy.py", "--config", str(CONFIG), "train.max_steps=1", "device=cpu"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path("copy.py", run_name="__main__")
    assert "Mine is done" in capsys.readouterr().out


def test_a_key_keeps_its_limits_in_a_subclass_that_declares_it_again():
    @dataclass
    class Optim(OptimConfig):
        lr: float = -1.0

    @dataclass
    class Mine(Config):
        optim: Optim = field(default_factory=Optim)

    with pytest.raises(UserError, match=r"optim\.lr=-1\.0 is not valid: it must be above 0"):
        Mine().check()
