"""What a run does differently for the sake of accelerators, on CPU devices."""

import concurrent.futures
import http.server
import re
import threading
import time
from pathlib import Path

import haiku as hk
import huggingface_hub.constants
import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import haiku_models
import pictures
from haiku_models import nets
from haiku_models.config.resolve import resolve
from haiku_models.data import safetensors_files
from haiku_models.data.images import survey
from haiku_models.errors import UsageError
from haiku_models.hardware import backends
from haiku_models.launch import job
from haiku_models.tasks.text import fusing
from haiku_models.training.devices import Devices
from haiku_models.training.precision import Precision
from support import Toy, advance, assert_same_bits, run, shared_state, toy, toy_config


class Normalised(Toy):
    def forward(self, inputs, is_training):
        return hk.Linear(1)(nets.BatchNorm()(inputs, is_training))[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("batch_norm", "shares"), [(None, 1), ("per_device", 4)])
def test_batch_norm_takes_its_statistics_over_the_batch_or_over_each_share(batch_norm, shares):
    experiment = advance(toy(Normalised, devices=4, batch_norm=batch_norm), 1)
    inputs = experiment.data["inputs"][experiment.trainer.program.examples(experiment.seeds[0], 0)]
    expected = inputs.reshape(shares, -1, 3).var(axis=1).mean(axis=0)
    found = shared_state(experiment).weights.state["batch_norm"]["variance"]
    np.testing.assert_allclose(found[0], expected, rtol=1e-5)


@pytest.mark.slow
def test_matmul_precision_is_stored_and_followed_when_the_run_is_used():
    run(toy_config(matmul_precision="highest", training_steps=2))
    with haiku_models.load("run").experiment.precision.scope():
        assert jax.config.jax_default_matmul_precision == "highest"


def test_a_replays_tolerance_follows_the_devices_products():
    found = [Precision("float32").coarsest(platform).name for platform in ("cpu", "gpu", "tpu")]
    assert found == ["float32", "float16", "bfloat16"]
    assert Precision("float32", "highest").coarsest("gpu") == np.float32


def images(**settings):
    small = {"data.path": "photos", "model.name": "lenet", "data.size": 16, "batch_size": 4}
    return job.prepare(resolve("image_resnet", small | settings), device_count=1).experiment


@pytest.mark.slow
def test_weights_are_uploaded_once_for_all_batches(monkeypatch):
    pictures.class_folders("photos", 60)
    experiment = images(eval_batch_size=1)
    weights = experiment.trainer.program.shared(experiment.weights)[0]
    from_host = []
    put = Devices.put_weights

    def noting(devices, given):
        from_host.append(isinstance(jax.tree.leaves(given)[0], np.ndarray))
        return put(devices, given)

    monkeypatch.setattr(Devices, "put_weights", noting)
    experiment.validate(weights)
    assert from_host[0]
    assert len(from_host) > 2
    assert not any(from_host[1:])


@pytest.mark.slow
def test_images_from_worker_processes_are_those_from_threads():
    pictures.class_folders("photos")
    batches = []
    for in_processes in (False, True):
        experiment = images(**{"augment.least_area": 0.3, "data.processes": in_processes})
        batches.append(experiment.trainer.host_batch(3))
        experiment.close()
    assert_same_bits(*batches)


def test_of_processes_that_start_together_one_surveys_the_images(monkeypatch):
    pictures.class_folders("photos")
    scans = []
    scan = survey._scan

    def slowly(*given):
        scans.append(time.sleep(0.3))
        return scan(*given)

    monkeypatch.setattr(survey, "_scan", slowly)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: images(), range(3)))
    assert len(scans) == 1


@pytest.mark.parametrize(
    ("name", "revision"), [("a/b", "main"), ("a/b@v2", "v2"), ("timm/resnet18.a1_in1k", "491b427b")]
)
def test_the_hub_is_asked_for_a_revision_and_offline_not_at_all(name, revision, monkeypatch):
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/" + "{repo_id}/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for is_offline in (False, True):
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
            with pytest.raises(UsageError, match="could not be fetched"):
                safetensors_files.load("pretrained", name)
        server.shutdown()
    (path,) = asked
    assert path.startswith(f"/{name.partition('@')[0]}/{revision}")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, None),
        (
            {"model.emb_dim": 272},
            "in training, with heads of width 136. The head dim must be <= 128",
        ),
        (
            {"eval_memory_length": 9},
            "in evaluation, with heads of width 8. The lengths must be even",
        ),
    ],
)
def test_fused_attention_says_what_cudnn_refuses(settings, said, with_cudnn, caplog):
    with_cudnn({"fused_attention": True} | settings)
    warnings = [text for text in caplog.messages if text.startswith("fused_attention")]
    assert [said in text for text in warnings] == ([True] if said else [])


@pytest.fixture
def with_cudnn(monkeypatch):
    """Prepares a small language model in bfloat16, for which JAX believes that cuDNN is there."""
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused_attention_stablehlo, "check_compute_capability", lambda _: False)
    monkeypatch.setattr(
        fused_attention_stablehlo, "is_cuda_compute_capability_equal", lambda _: False
    )
    Path("book.txt").write_text("so it goes. " * 999)
    given = {"data.path": "book.txt", "precision": "bfloat16", "sequence_length": 6}
    given |= {"model.emb_dim": 16, "model.num_heads": 2, "model.num_layers": 1}
    return lambda settings: job.prepare(
        resolve("text_transformer_xl", given | settings), device_count=1
    )


@pytest.mark.parametrize(
    ("settings", "backend", "is_deterministic", "is_fused"),
    [
        ({}, "gpu", False, True),
        ({"seeds": 2}, "gpu", False, True),
        ({}, "cpu", False, False),
        ({}, "gpu", True, False),
        ({"fused_attention": False}, "gpu", False, False),
        ({"precision": "float32"}, "gpu", False, False),
        ({"model.emb_dim": 272}, "gpu", False, False),
    ],
)
def test_training_takes_cudnns_attention_wherever_it_applies(
    settings, backend, is_deterministic, is_fused, with_cudnn, monkeypatch
):
    experiment = with_cudnn(settings).experiment
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(backends, "is_deterministic", lambda: is_deterministic)
    text = experiment.trainer.lower("cuda")[0].as_text()
    assert ("__cudnn$fmha" in text) == is_fused
    config = experiment.config
    of_logits = f"x2x6x{config.memory_length + 6}x"  # heads, queries and keys
    assert bool(re.search(f"stablehlo.exponential .*{of_logits}", text)) != is_fused
    assert not fusing.is_fused(experiment.config, is_training=False)


def test_fused_attention_is_refused_where_it_would_not_be_used():
    config = resolve("text_transformer_xl", {"data.path": "book.txt", "fused_attention": True})
    with pytest.raises(UsageError, match="needs precision=bfloat16 or float16"):
        job.prepare(config)
