"""A later release's defaults, stood in for by a recipe that has been changed."""

import copy

import pytest

import haiku_models as hm
from haiku_models.cli.main import main
from haiku_models.config import defaults
from haiku_models.config.resolve import resolve, short_keys
from haiku_models.configs import table_mlp
from haiku_models.errors import UsageError
from haiku_models.runs.folder import RunFolder

FLAGS = {"training_steps": 4, "model.name": "mlp_regression_small"}


@pytest.fixture
def release(monkeypatch):
    """Calling it makes table_mlp the next release's."""
    first = resolve("table_mlp", {"defaults_version": 1})
    first.defaults_version = None

    def released():
        return copy.deepcopy(first)

    monkeypatch.setattr(table_mlp, "get_config", released)
    monkeypatch.setattr(defaults, "NEWEST", 1)

    def get_config():
        config = released().unlock()
        settings = config.experiment_kwargs.config
        settings.batch_size = 32
        settings.ema_decay = 0.9
        defaults.attach(config, {1: {"batch_size": 64, "ema_decay": None}})
        return config.lock()

    def upgrade():
        monkeypatch.setattr(table_mlp, "get_config", get_config)
        monkeypatch.setattr(defaults, "NEWEST", 2)

    return upgrade


def test_an_earlier_version_is_the_earlier_recipe_but_for_what_the_user_has_set(release):
    before = short_keys(resolve("table_mlp").to_dict())
    assert before["defaults_version"] == 1
    with pytest.raises(UsageError, match="defaults_version: expected 1 to 1"):
        resolve("table_mlp", {"defaults_version": "2"})
    release()
    assert short_keys(resolve("table_mlp", {"defaults_version": "1"}).to_dict()) == before
    assert resolve("table_mlp").experiment_kwargs.config.batch_size == 32
    own = table_mlp.get_config()
    own.experiment_kwargs.config.batch_size = 8
    settings = resolve(own, {"defaults_version": 1, "ema_decay": 0.5}).experiment_kwargs.config
    assert (settings.batch_size, settings.ema_decay) == (8, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("place", [{}, {"checkpoint_dir": "mine"}])
def test_a_run_goes_on_with_its_own_defaults_until_it_is_restarted(release, place, caplog):
    first = hm.train("table_mlp", FLAGS | place, devices=1)
    release()
    longer = hm.train("table_mlp", FLAGS | place | {"training_steps": 6}, devices=1)
    assert longer.folder == first.folder
    assert "began with defaults_version=1" in caplog.text
    assert f"Resuming {first.folder} at step 4" in caplog.text
    fresh = hm.train("table_mlp", FLAGS | place, devices=1, restart=True)
    assert RunFolder(fresh.folder).read_config()["identity"]["batch_size"] == 32
    assert hm.train("table_mlp", FLAGS | place, devices=1).folder == fresh.folder


@pytest.mark.slow
def test_the_commands_find_an_earlier_run_and_another_run_takes_the_newest(release, capsys):
    flags = ["--config=table_mlp", "--devices=1", *(f"--config.{k}={v}" for k, v in FLAGS.items())]
    sweep = ["sweep", *flags, "--over=optimizer.learning_rate=0.1,0.01"]
    assert main(["train", *flags]) == main(sweep) == 0
    capsys.readouterr()
    release()
    for command in (["train", *flags], sweep):
        assert main(command) == 0
        assert "began with defaults_version=1" in capsys.readouterr().err
    assert main(["train", *flags, "--config.random_seed=1"]) == 0
    assert "of batch 32" in capsys.readouterr().err
