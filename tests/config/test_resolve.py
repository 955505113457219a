import enum
from pathlib import Path

import pytest
from jaxline import base_config

from haiku_models.config import flags, loading
from haiku_models.config.resolve import resolve, short_keys
from haiku_models.errors import UsageError
from haiku_models.launch import job


def keys(recipe="table_mlp", *words):
    overrides, rest = flags.split_overrides(words)
    assert not rest
    return short_keys(resolve(recipe, overrides).to_dict())


@pytest.mark.parametrize("recipe", loading.recipes())
def test_each_recipe_is_a_locked_jaxline_config_that_names_its_experiment(recipe):
    config = resolve(recipe)
    base_config.validate_config(config)
    assert config.is_locked
    assert loading.reference_to(loading.load_class(config.experiment)) == config.experiment


def test_flags_in_each_form_with_and_without_the_prefix():
    found = keys(
        "table_mlp",
        *("--config.batch_size=32", "--config.experiment_kwargs.config.data.path", "a=b.csv"),
        *("--config.optimizer.learning_rate=1", "--config.training_steps=1e3"),
        *("--config.log_all_train_data", "--noconfig.log_async"),
        *("--config.model.hidden_sizes=64,32", "--config.model.frequency_scales[1]=2"),
    )
    assert (found["batch_size"], found["data.path"]) == (32, "a=b.csv")
    assert repr((found["optimizer.learning_rate"], found["training_steps"])) == "(1.0, 1000)"
    assert (found["log_all_train_data"], found["log_async"]) == (True, False)
    assert found["model.hidden_sizes"] == (64, 32)
    assert found["model.frequency_scales"] == (0.05, 2.0)


OPTIONAL = {
    "init_from": "runs/earlier",
    "regression_loss": "huber",
    "quantile": 0.9,
    "tweedie_power": 1.2,
    **dict.fromkeys(("data.weight", "data.exposure", "data.text"), "size"),
    **dict.fromkeys(("data.increasing", "data.decreasing"), "size,age"),
    **dict.fromkeys(("training_steps", "validation_interval", "early_stopping_patience"), 7),
    **dict.fromkeys(("optimizer.warmup_steps", "optimizer.decay_steps"), 7),
    **dict.fromkeys(("profile_start", "profile_steps", "data.folds", "data.fold"), 7),
    "epochs": 0.5,
    **dict.fromkeys(("best_model_eval_metric_higher_is_better", "data.header"), False),
    **dict.fromkeys(("checkpoint_dir", "data.validation_path", "data.test_path"), "007"),
    **dict.fromkeys(("data.target", "data.features", "data.ignore", "data.categorical"), "1,2"),
    **dict.fromkeys(
        ("data.group", "data.time", "data.missing", "data.not_missing", "data.delimiter"), "1"
    ),
    **dict.fromkeys(("data.encoding", "data.decimal", "data.date_order", "data.task"), "x"),
    **dict.fromkeys(("data.numeric", "data.dates", "data.sheet"), "2024"),
    "data.target_transform": "log",
    "data.split": "random",
    "matmul_precision": "highest",
    "batch_norm": "per_device",
    "checkpoint_interval_type": "steps",
    "data.target_bounds": (0.0, 1.5),
    "periodic_action_growth_ratios": (1.0, 2.0),
}


def test_every_optional_key_can_be_set_by_flag_and_gets_its_type():
    assert {key for key, value in keys().items() if value is None} == set(OPTIONAL)
    for key, value in OPTIONAL.items():
        found = keys("table_mlp", f"--config.{key}={value}", "--config.interval_type=steps")
        assert repr(found[key]) == repr(value)
    assert keys("table_mlp", "--config.optimizer.clip_norm=None")["optimizer.clip_norm"] is None
    assert keys("table_mlp", "--config.ema_decay=None")["ema_decay"] is None


def test_the_models_name_brings_its_arguments_in_any_order():
    name, argument = "--config.model.name=mlp_regression", "--config.model.dropout_rate=0.1"
    found = keys("table_mlp", argument, name)
    assert found == keys("table_mlp", name, argument)
    assert {k: v for k, v in found.items() if k.startswith("model.")} == {
        "model.name": "mlp_regression",
        "model.hidden_sizes": (100, 100),
        "model.dropout_rate": 0.1,
    }


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("batch_sise=3", r"Did you mean --config\.batch_size\?"),
        ("optimizer.learning_rat=3", r"--config\.optimizer\.learning_rate\?"),
        ("learning_rate=3", r"--config\.optimizer\.learning_rate\?"),
        ("optimiser.nam=3", r"--config\.optimizer\.name\?"),
        ("optimizer.lr=3", "optimizer has b1, b2, beta2, clip_norm, decay_steps, eps, .* learning"),
        ("model=mlp", "It is a section"),
        ("batch_size=many", "batch_size: expected a whole number, got 'many'"),
        ("batch_size=2.5", "expected a whole number"),
        ("batch_size=True", "expected a whole number"),
        ("batch_size=None", "expected a whole number"),
        ("batch_size=0", "batch_size: expected more than 0"),
        ("optimizer.learning_rate=nan", "expected a number"),
        ("optimizer.learning_rate=-1", "expected 0 or more"),
        ("log_async=maybe", "expected True or False"),
        ("model.hidden_sizes=3,a", "expected a whole number"),
        ("model.name=mlp_ensembel", "Did you mean 'mlp_ensemble'"),
        ("model.name=gln", "needs another recipe"),
        ("model.name=logistic_regression", "not for regression. Here, choose from table_ens"),
        ("model.hidden_sizes=0", "expected positive sizes"),
        ("optimizer.name=adamm", "Did you mean 'adam'"),
        ("precision=bfloat", "Did you mean 'bfloat16'"),
        ("interval_type=step", "Did you mean 'steps'"),
        ("log_train_data_interval=0", "whole steps"),
        ("training_steps=1e9", "at most 16,777,216"),
        ("experiment=builtins:dict", "not a jaxline AbstractExperiment"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_run_folder_is_made(flag, message):
    key, _, value = flag.partition("=")
    with pytest.raises(UsageError, match=message):
        job.prepare(resolve("table_mlp", {key: value}))
    assert not Path("runs").exists()


def test_a_length_by_flag_replaces_the_recipes_in_either_unit():
    in_steps = resolve("table_mlp", {"training_steps": 5})
    in_epochs = resolve(in_steps, {"epochs": 2})
    assert (in_epochs.training_steps, in_steps.experiment_kwargs.config.training_steps) == (None, 5)
    with pytest.raises(UsageError, match="Give only one"):
        resolve("table_mlp", {"epochs": 2, "training_steps": 5})


def test_a_users_config_file_takes_an_argument_and_its_errors_name_the_line():
    Path("mine.py").write_text(
        "from haiku_models.configs import table_mlp\n"
        "def get_config(size):\n"
        "    config = table_mlp.get_config()\n"
        "    config.experiment_kwargs.config.model.hidden_sizes = (int(size),)\n"
        "    config.experiment_kwargs.config.data.target = ['a', 3]\n"
        "    return config\n"
    )
    found = keys("mine.py:12")
    assert (found["recipe"], found["model.hidden_sizes"]) == ("mine", (12,))
    with pytest.raises(UsageError, match=r"mine\.py, line 4: ValueError"):
        resolve("mine.py:twelve")
    with pytest.raises(UsageError, match=r"needs one: mine\.py:ARGUMENT"):
        resolve("mine.py")
    with pytest.raises(UsageError, match="Did you mean 'table_mlp'"):
        resolve("table-mlp")


def test_a_misspelt_key_in_a_config_file_is_refused():
    Path("mine.py").write_text(
        "from haiku_models.configs import table_mlp\n"
        "def get_config():\n"
        "    table_mlp.get_config().experiment_kwargs.config.batchsize = 8\n"
    )
    with pytest.raises(UsageError, match=r'(?s)line 3: .*Did you mean "batch_size"'):
        resolve("mine.py")


def test_a_plain_jaxline_config_keeps_its_own_keys():
    colour = enum.Enum("Colour", "RED BLUE")
    config = base_config.get_base_config()
    config.experiment_kwargs = type(config)(
        {"config": {"model": {"name": "own"}, "colour": colour.RED, "random_seed": 1, "rate": None}}
    )
    flags_given = {"colour": "blue", "random_seed": "3", "rate": "0.5"}
    found = short_keys(resolve(config, flags_given).to_dict())
    assert (found["colour"], found["rate"], found["model.name"]) == (colour.BLUE, 0.5, "own")
    assert (found["random_seed"], found["experiment_kwargs.config.random_seed"]) == (3, 1)


def test_a_flagfile_stands_for_its_flags():
    Path("flags.txt").write_text(
        "--config=table_mlp\n--config.training_steps=5\n--config.seeds=2\n"
    )
    parser = flags.Parser()
    flags.add_launch_flags(parser)
    arguments = parser.parse(["--flagfile", "flags.txt", "--config.seeds=3"])
    assert arguments.overrides == {"training_steps": "5", "seeds": "3"}
    with pytest.raises(UsageError, match=r"--flagfile: .*absent\.txt"):
        parser.parse(["--flagfile=absent.txt"])
