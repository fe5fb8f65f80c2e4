"""Pretrained models and language models, against `transformers` run on one record at a time."""

import json
import shutil
import zlib
from functools import partial
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fedmia
from fedmia.attacks import History
from fedmia.attacks.language_models import MinK, ReferenceRatio, TokenLoss, ZlibRatio
from fedmia.federation.views import ModelView
from fedmia.models import checkpoint
from fedmia.planning.plan import plan_study
from fedmia.tasks.language_model import LanguageModel
from fedmia.training import frozen_outputs
from fedmia.training.analyzers.dense import create_analyzer
from fedmia.training.analyzers.pretrained import compute_window_cosines
from fedmia.training.backends.network import create_network
from fedmia.training.backends.pretrained import runner
from fedmia.training.backends.pretrained.micro_batches import split_by_length
from tests.pretrained_models import make_reviews, save_checkpoint
from tests.support import CPU, flatten_tensors, run_study


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: save_checkpoint(root / name, name) for name in ("gpt2", "bert", "vit", "resnet")}


def create_settings(directories, architecture, row_count=12, **model):
    data = {"frame": make_reviews(row_count), "text": "review", "label": "label"}
    subpopulations = {"column": "site"}
    if architecture == "gpt2":
        data = {**data, "label": None, "task": "language_model"}
    if architecture in ("vit", "resnet"):
        data = {"name": "digits", "max_rows": row_count}
        subpopulations = {"kind": "random"}
    return {
        "trials": 1,
        "combine": False,
        "data": data,
        "subpopulations": subpopulations,
        "federation": {"clients": 1, "rounds": 1, "local_steps": 2},
        "model": {"name": directories[architecture], **model},
    }


def plan_cell(settings):
    return plan_study(fedmia.Scenario(**settings), workers=1)[0]


def compute_loop_results(cell_plan, weights):
    """Each record's loss and gradient from a separate copy of the model, without padding."""
    model_spec = cell_plan.model_spec
    table = cell_plan.game.population.table
    name = model_spec.checkpoint.name
    is_causal = table.task == "language_model"
    auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    module = torch.nn.ModuleDict({"backbone": auto_class.from_pretrained(name)})
    if layers := [key[9:].partition(".lora_A")[0] for key in model_spec.shapes if "lora_A" in key]:
        config = peft.LoraConfig(
            r=8, lora_alpha=16, target_modules=layers, fan_in_fan_out=is_causal
        )
        peft.inject_adapter_in_model(config, module.backbone)
    if not is_causal:
        module["head"] = torch.nn.Sequential(
            torch.nn.Linear(*model_spec.shapes["head.0.weight"][::-1])
        )
    parameters = [module.eval().get_parameter(key) for key in model_spec.shapes]
    torch.nn.utils.vector_to_parameters(weights.clone(), parameters)
    tokenizer = table.texts and transformers.AutoTokenizer.from_pretrained(name)

    def compute_loss(index):
        if is_causal:
            tokens = torch.tensor([tokenizer(table.texts[index])["input_ids"][:-1]])
            return module.backbone(tokens, labels=tokens).loss
        if tokenizer:
            states = module.backbone(torch.tensor([tokenizer(table.texts[index])["input_ids"]]))[0]
        else:
            image = torch.from_numpy(table.features[index]).view(1, 1, 8, 8)
            image = torch.nn.functional.interpolate(image, 16, mode="bilinear")
            mean, deviation = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]])[..., None, None]
            states = module.backbone((image - mean) / deviation)[0]
        embedding = states.mean(dim=(2, 3) if states.dim() == 4 else 1)
        return -module["head"](embedding).log_softmax(dim=1)[0, table.labels[index]]

    losses = [compute_loss(index) for index in range(len(table))]
    gradients = [flatten_tensors(torch.autograd.grad(loss, parameters)) for loss in losses]
    return torch.stack(losses).detach(), torch.stack(gradients)


def sample_weights(model_spec):
    weights = torch.from_numpy(model_spec.create_initial_weights(np.random.default_rng(0)))
    return weights + 0.05 * torch.randn_like(weights)


@pytest.mark.parametrize(
    ("architecture", "trainable", "is_factored"),
    [
        ("gpt2", "lora", True),
        ("gpt2", "all", False),
        ("bert", "lora", True),
        ("bert", "all", False),
        ("vit", "lora", True),
        ("resnet", "lora", False),
    ],
)
def test_gradients_equal_a_loop(directories, monkeypatch, architecture, trainable, is_factored):
    # Several micro-batches, of which some are recomputed.
    monkeypatch.setattr(runner, "_MAX_CPU_TOKENS", 30)
    cell_plan = plan_cell(create_settings(directories, architecture, trainable=trainable))
    model_spec = cell_plan.model_spec
    assert runner.PretrainedRunner(model_spec, CPU).verify_record_gradients() == is_factored
    assert trainable == "all" or all("lora_" in key or "head" in key for key in model_spec.shapes)
    trainer = cell_plan.create_trainer(CPU)
    weights = sample_weights(model_spec)
    losses, gradients = compute_loop_results(cell_plan, weights)
    norms = gradients.norm(dim=1)
    scale = torch.rand(1, len(losses))
    for clip in (None, norms.median().view(1, 1)):
        network = create_network(model_spec, weights[None], is_clipped=clip is not None)
        actual = torch.zeros_like(weights)
        with torch.no_grad():
            outputs = network.forward(trainer.features[None])
            state = network.backward(
                trainer.task.compute_label_gradients(outputs, trainer.labels[None])
            )
            network.add_gradient_sum(actual, state, scale=scale, clip=clip)
        factors = scale if clip is None else scale * (clip / norms).clamp(max=1)
        torch.testing.assert_close(actual, factors[0] @ gradients, rtol=1e-3, atol=1e-4)
    update = 0.01 * gradients[0]
    [statistics] = create_analyzer(model_spec, weights + update).compute_pairwise_statistics(
        update[None], trainer.features, trainer.labels
    )
    torch.testing.assert_close(statistics[:, 0], losses, rtol=1e-4, atol=1e-4)
    [statistics] = create_analyzer(model_spec, weights).compute_pairwise_statistics(
        update[None], trainer.features, trainer.labels
    )
    expected = torch.stack([torch.cosine_similarity(gradients, update[None]), norms], dim=1)
    torch.testing.assert_close(statistics[:, 1:], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_padding_changes_no_score(directories, architecture):
    cell_plan = plan_cell(create_settings(directories, architecture, trainable="lora"))
    trainer = cell_plan.create_trainer(CPU)
    weights = sample_weights(cell_plan.model_spec)
    analyzer = create_analyzer(cell_plan.model_spec, weights)
    for compute_scores in (
        lambda features: trainer.compute_logits(weights, features),
        lambda features: analyzer.compute_token_similarities(features, 3),
    ):
        expected = torch.cat([compute_scores(record[None]) for record in trainer.features])
        torch.testing.assert_close(compute_scores(trainer.features), expected)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(1, 200), st.integers(1, 9)
)
def test_micro_batches_partition_the_records_within_their_limits(lengths, max_tokens, max_records):
    lengths = np.array(lengths)
    micro_batches = split_by_length(lengths, max_tokens, max_records)
    assert sorted(np.concatenate(micro_batches)) == list(range(len(lengths)))
    for indices in micro_batches:
        assert lengths[indices[-1]] == lengths[indices].max() and len(indices) <= max_records
        assert len(indices) == 1 or len(indices) * lengths[indices[-1]] <= max_tokens


@pytest.mark.parametrize("padding", [[], [1.0] * 20])
def test_language_model_scores_equal_their_definitions(directories, padding):
    outputs = np.array([[-0.1, -0.2, -3, -0.5, -1.2, *padding]])
    view = ModelView(outputs, np.array([1.75]), task=LanguageModel(outputs.shape[1]))
    assert TokenLoss().observe(view) == pytest.approx([-1])
    assert ReferenceRatio().observe(view) == pytest.approx([0.75])
    assert 1 / (1 + np.exp(-view.label_margins)) == pytest.approx([np.exp(-1)])
    for k, expected in ((0.05, -3), (0.2, -3), (0.4, -2.1), (1, -1)):
        assert MinK(k=k).observe(view) == pytest.approx([expected])
    table = plan_cell(create_settings(directories, "gpt2")).game.population.table
    scores = ZlibRatio().decide(ZlibRatio().observe(view), History(table, np.array([3]), 0, 1, {}))
    assert scores == pytest.approx([-1 / len(zlib.compress(table.texts[3].encode()))])


def test_window_cosines_equal_a_loop_and_ignore_a_rotation():
    states = torch.randn(1, 7, 4)
    mask = torch.arange(7)[None] < 6
    pairs = [(i, j) for i in range(6) for j in range(i + 1, min(6, i + 4))]
    expected = np.mean([torch.cosine_similarity(states[0, i], states[0, j], 0) for i, j in pairs])
    for rotation in (torch.eye(4), torch.linalg.qr(torch.randn(4, 4)).Q):
        assert compute_window_cosines(states @ rotation, mask, 3).item() == pytest.approx(
            expected, abs=1e-6
        )


def test_baseline_is_the_pretrained_models_perplexity_per_token(directories):
    settings = create_settings(directories, "gpt2", max_tokens=8)
    cell_plan = plan_cell(settings)
    table = cell_plan.game.population.table
    assert max(len(text.split()) for text in table.texts) == 7 and "truncated" in table.notes[-1]
    weights = cell_plan.model_spec.create_initial_weights(np.random.default_rng(1))
    losses, _ = compute_loop_results(cell_plan, torch.from_numpy(weights))
    is_held_out = cell_plan.game.sample_split(0).roles == 1
    token_counts = np.array([len(text.split()) for text in table.texts])
    expected = np.exp(np.average(losses.numpy(), weights=token_counts * is_held_out))
    row = run_study(settings, training={"learning_rate": 0}).summary.iloc[0]
    assert row["baseline_perplexity"] == pytest.approx(expected, rel=1e-4)
    assert row["held_out_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_members_are_found_only_after_fine_tuning(directories):
    summary = run_study(
        create_settings(directories, "gpt2", row_count=60),
        trials=8,
        attacks=["reference_ratio", "token_loss", "zlib_ratio", "min_k", "lira", "rmia"],
        warmup=2,
        federation={"clients": 1, "rounds": 1, "local_steps": 8},
        sweep={"training.learning_rate": [0, 0.03]},
    ).summary.query("against == 'held_out'")
    untrained, trained = (rows for _, rows in summary.groupby("training.learning_rate"))
    assert (untrained["advantage_low"] <= 0).all() and not untrained["model_learned"].any()
    assert trained.set_index("attack")["advantage_low"]["reference_ratio"] > 0.3
    assert (trained["member_perplexity"] < trained["baseline_perplexity"]).all()


def test_embeddings_are_cached_until_the_model_changes(directories, tmp_path, monkeypatch):
    calls = []
    compute_outputs = frozen_outputs.compute_frozen_outputs
    monkeypatch.setattr(
        frozen_outputs,
        "compute_frozen_outputs",
        lambda *values: calls.append(1) or compute_outputs(*values),
    )
    directory = shutil.copytree(directories["bert"], tmp_path / "bert")
    settings = create_settings({"bert": str(directory)}, "bert", row_count=40)
    keys = [run_study(settings, tmp_path / "out").run["cells"][0]["cache"] for _ in range(2)]
    assert (len(calls), keys[0]) == (1, keys[1])
    model = transformers.AutoModel.from_pretrained(directories["bert"])
    torch.nn.init.normal_(model.embeddings.word_embeddings.weight)
    model.save_pretrained(directory)
    assert run_study(settings, tmp_path / "out").run["cells"][0]["cache"] != keys[0]
    assert len(calls) == 2


def test_head_reads_mean_embeddings_beside_the_other_columns(directories):
    settings = create_settings(directories, "bert")
    frame = settings["data"]["frame"]
    frame.insert(0, "age", np.arange(12) % 3)
    cell_plan = plan_cell(settings)
    assert cell_plan.model_spec.widths == (17, 2)
    model = transformers.AutoModel.from_pretrained(directories["bert"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(directories["bert"])
    inputs = (torch.tensor([tokenizer(text)["input_ids"]]) for text in frame["review"])
    expected = torch.cat([model(tokens)[0].mean(dim=1) for tokens in inputs]).detach().numpy()
    expected -= expected.mean(axis=0)
    expected *= 3 / np.sqrt(np.square(expected).sum(axis=1).mean())
    features = cell_plan.game.population.table.features
    np.testing.assert_allclose(features, np.column_stack([frame["age"] / 2, expected]), atol=1e-4)


def test_defaults_follow_the_task_and_the_swept_model(directories):
    settings = create_settings(directories, "gpt2")
    assert fedmia.Scenario(**settings).model.trainable == "lora"
    scenario = fedmia.Scenario(**settings, sweep={"model.trainable": ["lora", "all"]})
    plan = plan_study(scenario, workers=1)
    assert [item.cell.scenario.training.learning_rate for item in plan] == [0.002, 5e-5]
    assert "learning_rate" not in scenario.to_json()["training"]


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def write_index(directory, shard_name):
    (directory / "other").mkdir()
    (directory / "model.safetensors").rename(directory / shard_name)
    index = {"metadata": {}, "weight_map": {"weight": shard_name}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def add_custom_code(directory):
    (directory / "custom.py").write_text("raise SystemExit('the code of the checkpoint ran')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    update_config(directory, model_type="unknown", auto_map=classes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"),
            "no model.safetensors",
        ),
        (lambda path: (path / "adapter_config.json").write_text("{}"), "PEFT adapter"),
        (lambda path: (path / "model.safetensors").write_bytes(b"truncated"), "cannot use"),
        (lambda path: [file.unlink() for file in path.glob("tokenizer*")], "tokenizer"),
        (lambda path: update_config(path, num_hidden_layers=3), "no weights for"),
        (add_custom_code, "never runs"),
        (partial(write_index, shard_name="weights.bin"), "needs weights.bin"),
        (partial(write_index, shard_name="other/w.safetensors"), "needs other/w.safetensors"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_unusable_checkpoint_is_rejected(directories, tmp_path, change, message):
    directory = shutil.copytree(directories["bert"], tmp_path / "bert")
    change(directory)
    with pytest.raises(fedmia.InputError, match=message):
        plan_cell(create_settings({"bert": str(directory)}, "bert"))


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("gpt2", {"model.trainable": "head"}, "'lora' or 'all'"),
        ("gpt2", {"model.lora_modules": ["query"]}, "no layer named query"),
        ("gpt2", {"attacks": ["entropy"]}, "These do: .*min_k"),
        ("bert", {"attacks": ["embedding_similarity"]}, "requires a pretrained text model"),
        ("bert", {"attacks": [{"kind": "gradient_support", "observer": "server"}]}, "hashed words"),
        ("bert", {"model.trainable": "lora", "attacks": ["boundary"]}, "model.trainable='lora'"),
        ("bert", {"model.trainable": "lora", "defenses": ["mixup"]}, "These do: .*local_dp"),
        ("bert", {"model.trainable": "lora", "subpopulations": {"kind": "random"}}, "data.drop"),
        ("bert", {"data.scaling": "standard"}, "has no effect"),
        ("bert", {"model.kind": "mlp"}, "model.name: has no effect"),
        ("bert", {"sweep.data.text_features": [64, 512]}, "text_features: has no effect"),
        ("bert", {"model.trainable": "lora", "model.lora_modules": ["pooler.dense"]}, "no layer"),
        ("bert", {"data.frame": make_reviews(12).assign(review=None, age=1.5)}, "empty in every"),
        ("gpt2", {"federation.local_layers": ["head"]}, "has no 'head'"),
    ],
)
def test_unsupported_settings_are_rejected(directories, architecture, overrides, message):
    scenario = fedmia.Scenario(**create_settings(directories, architecture)).replace(overrides)
    with pytest.raises(fedmia.InputError, match=message):
        plan_study(scenario, workers=1)


def test_only_an_absent_model_is_downloaded_and_only_its_data_files(directories, monkeypatch):
    calls = []

    def download_snapshot(name, *, local_files_only, allow_patterns, **options):
        calls.append(local_files_only)
        for file_name in ("modeling.py", "pytorch_model.bin"):
            assert not any(map(Path(file_name).match, allow_patterns))
        if name == "owner/absent":
            raise OSError("404")
        return directories["bert"]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    assert checkpoint.resolve_checkpoint("owner/cached", None).commit == "bert"
    assert all(calls)
    with pytest.raises(fedmia.InputError, match="hf download owner/absent"):
        checkpoint.resolve_checkpoint("owner/absent", None)


def test_missing_extra_names_the_command(monkeypatch):
    def get_version(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(checkpoint, "version", get_version)
    with pytest.raises(fedmia.InputError, match=r"pip install '.\[pretrained\]'"):
        checkpoint.resolve_checkpoint("owner/model", None)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["gpt2", "bert", "resnet"])
def test_gpu_statistics_equal_those_of_the_cpu(directories, architecture):
    cell_plan = plan_cell(create_settings(directories, architecture, trainable="lora"))
    weights = sample_weights(cell_plan.model_spec)
    statistics = []
    for device in (CPU, torch.device("cuda")):
        trainer = cell_plan.create_trainer(device)
        analyzer = create_analyzer(cell_plan.model_spec, weights.to(device))
        updates = 0.1 * weights[None].to(device)
        statistics.append(
            analyzer.compute_pairwise_statistics(updates, trainer.features, trainer.labels).cpu()
        )
    torch.testing.assert_close(*statistics, rtol=1e-2, atol=1e-2)
