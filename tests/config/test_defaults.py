"""A recipe's rules, and a later release's defaults, stood in for by a recipe with another rule."""

import pytest

import haiku_models as hm
from haiku_models.cli.main import main
from haiku_models.config import base, loading, rules
from haiku_models.config.resolve import resolve
from haiku_models.configs import table_mlp
from haiku_models.launch import job
from haiku_models.runs.folder import RunFolder

FLAGS = {"training_steps": 4, "model.name": "mlp_regression_small"}
KEPT = "batch_size=64 (today 32)"


def smaller_batch(draft):
    draft.suggest({"batch_size": 32, "ema_decay": 0.9})


def recipe(*functions):
    config = base.gradient_config("support:Toy")
    config.experiment_kwargs.config.model = base.model_section("mlp_ensemble")
    return rules.finish(config, *functions)


def settings_of(config, flags=None, **options):
    return resolve(config, flags, **options).experiment_kwargs.config


def test_a_rule_sets_only_what_no_flag_file_or_stored_run_has():
    def found(*arguments, **options):
        settings = settings_of(*arguments, **options)
        return settings.batch_size, settings.ema_decay

    assert found(recipe(smaller_batch)) == (32, 0.9)
    assert found(recipe(smaller_batch), by_rule=False) == (64, None)
    assert found(recipe(smaller_batch), {"ema_decay": 0.5}) == (32, 0.5)
    assert found(recipe(smaller_batch), kept={"batch_size": 8, "ema_decay": None}) == (8, None)
    in_file = recipe(smaller_batch)
    in_file.experiment_kwargs.config.batch_size = 64  # as the default is
    in_file.experiment_kwargs.config.ema_decay = None
    assert found(in_file) == (64, None)
    assert {"batch_size", "ema_decay"} <= {*resolve(in_file).given_keys}


def test_a_later_rule_leaves_alone_what_an_earlier_one_has_suggested():
    config = recipe(smaller_batch, lambda draft: draft.suggest({"batch_size": 8, "seeds": 2}))
    settings = settings_of(config)
    assert (settings.batch_size, settings.seeds) == (32, 2)


def test_values_that_go_together_are_all_set_or_none_is():
    config = recipe(lambda draft: draft.suggest_together({"batch_size": 32, "seeds": 2}))
    assert settings_of(config, {"batch_size": 32}).seeds == 2
    assert settings_of(config, {"batch_size": 8}).seeds == 1


def test_a_rules_model_keys_are_for_the_recipes_model_alone():
    config = recipe(lambda draft: draft.suggest({"model.hidden_sizes": (7,)}))
    assert settings_of(config).model.hidden_sizes == (7,)
    assert settings_of(config, {"model.name": "table_ensemble"}).model.get("hidden_sizes") != (7,)


@pytest.fixture
def upgrade(monkeypatch):
    """Calling it makes table_mlp the next release's."""
    finish = rules.finish

    def with_new_rule(config, *functions):
        return finish(config, smaller_batch, *functions)

    return lambda: monkeypatch.setattr(table_mlp.rules, "finish", with_new_rule)


@pytest.mark.slow
@pytest.mark.parametrize("place", [{}, {"checkpoint_dir": "mine"}])
def test_a_run_goes_on_with_its_own_defaults_until_it_is_restarted(upgrade, place, caplog):
    first = hm.train("table_mlp", FLAGS | place, devices=1)
    upgrade()
    longer = hm.train("table_mlp", FLAGS | place | {"training_steps": 6}, devices=1)
    assert longer.folder == first.folder
    assert KEPT in caplog.text
    assert f"Resuming {first.folder} at step 4" in caplog.text
    fresh = hm.train("table_mlp", FLAGS | place, devices=1, restart=True)
    assert RunFolder(fresh.folder).read_config()["identity"]["batch_size"] == 32
    assert hm.train("table_mlp", FLAGS | place, devices=1).folder == fresh.folder


@pytest.mark.slow
def test_the_commands_find_an_earlier_run_and_another_run_takes_the_newest(upgrade, capsys):
    flags = ["--config=table_mlp", "--devices=1", *(f"--config.{k}={v}" for k, v in FLAGS.items())]
    sweep = ["sweep", *flags, "--over=optimizer.learning_rate=0.1,0.01"]
    assert main(["train", *flags]) == main(sweep) == 0
    capsys.readouterr()
    upgrade()
    for command in (["train", *flags], sweep):
        assert main(command) == 0
        assert KEPT in capsys.readouterr().err
    assert main(["train", *flags, "--config.random_seed=1"]) == 0
    assert "of batch 32" in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted({*loading.recipes()} - {"rl_offline"}))  # It reads a log.
def test_every_recipe_builds_with_its_defaults(name):
    """Other tests give sizes, and so would miss a default of None that nothing fills in."""
    settings = loading.load_recipe(name)[1].experiment_kwargs.config
    needs_data = "data" in settings and settings.data.path is None and "env" not in settings
    needed = {"data.path": "builtin:digits"} if needs_data else {}
    needed |= {"allow_train_from_scratch": True} if name == "image_byol_eval" else {}
    config = resolve(name, needed)
    experiment = job.build(loading.load_class(config.experiment), "train", config)
    assert config.experiment_kwargs.config.batch_size % len(experiment.devices) == 0
    experiment.close()
