"""The docs' Python snippets work, their tables match the result files, and installing works."""

import copy
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tables
import torch
import transformers
from doc_pages import DOCUMENTED_ENCODER, find_code_blocks, get_section
from support import (
    ROOT,
    TEST_SETTINGS,
    are_models_equal,
    are_weights_equal,
    format_flags,
    generate_plain_rows,
    make_test_config,
    read_checkpoint,
    read_run_metrics,
)

import classic
import common
import der
import increprotonet
import sckd

MODULES = {"common", "sckd", "der", "classic", "increprotonet"}


def run_snippet(page, heading, encoder_path="", **variables):
    """Execute the section's Python block on ./data, and return its variables."""
    section = get_section((ROOT / "docs" / page).read_text(encoding="utf-8"), heading)
    [code] = [block for language, block in find_code_blocks(section) if language == "python"]
    code = code.replace(DOCUMENTED_ENCODER, encoder_path).replace("examples/relations", "data")
    exec(code, variables)
    return variables


def shorten_sckd_training(monkeypatch):
    settings = TEST_SETTINGS[sckd][1] | {"device": "cpu", "precision": "fp32"}
    monkeypatch.setattr(sckd, "Config", partial(sckd.Config, **settings))


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_page_tables_match_result_files(page):
    text = page.read_text(encoding="utf-8")
    assert tables.fill_tables(text) == text, "run python docs/tools/tables.py"


def test_fill_tables_corrects_a_wrong_metric():
    name = "increprotonet-fewrel-5shot.json"
    page = f"| run | Both | paper |\n|---|---|---|\n| [x](results/{name}) | 1 | 2 |\n"
    results = json.loads((ROOT / "docs/results" / name).read_bytes())
    cells = tables.fill_tables(page).splitlines()[-1].split(" | ")
    assert cells[1].startswith(f"{results['mean']['both']:.2f}") and cells[2] == "2 |"


def test_pages_link_every_result_file():
    text = "".join(page.read_text(encoding="utf-8") for page in tables.PAGES)
    linked_names = {name for name, _ in tables.LINK.findall(text)}
    assert linked_names == {path.name for path in ROOT.glob("docs/results/*.json")}


@pytest.mark.parametrize(
    "script, name",
    [
        (sckd, "sckd-fewrel-5shot"),
        (der, "der-seq-mnist-der++-500"),
        (classic, "classic-asc"),
        (increprotonet, "increprotonet-fewrel-5shot"),
    ],
)
def test_default_settings_equal_those_of_the_recorded_run(script, name):
    recorded = json.loads((ROOT / f"docs/results/{name}.json").read_bytes())["config"]
    defaults = script.resolve_config(script.Config()).to_json()
    for setting in defaults.keys() - script.Config.runtime_flags - {"matrix", "precision"}:
        assert defaults[setting] == recorded[setting], setting


def test_der_tensor_snippet_retains_every_task():
    torch.manual_seed(0)
    config = der.resolve_config(der.Config(data="seq-digits", device="cpu"))
    tasks, network = der.create_image_tasks(config), der.ImageNetwork(64)
    stream = [batch for task in tasks for batch in der.iterate_epochs([task], config)]
    optimizer = torch.optim.SGD(network.parameters(), 0.03)
    variables = {"network": network, "optimizer": optimizer, "stream": stream}
    run_snippet("reference.md", "DER++ on tensors", **variables)
    for x, y in (task.eval_data for task in tasks):
        assert (network(x).argmax(1) == y).float().mean() > 0.6


def test_der_classifier_snippet_retains_first_task_and_restores_buffer(tiny_encoder_path):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_encoder_path)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny_encoder_path, num_labels=8
    )
    texts = [[row["text"] for row in generate_plain_rows("train", task)] for task in (0, 1)]
    targets = torch.arange(8).repeat_interleave(8).view(2, 32)  # [task, example]
    stream = [
        ([texts[task][index] for index in indices], targets[task, indices])
        for task in (0, 1)
        for indices in common.sample_batch_indices(32, 8, epochs=15)
    ]
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    variables = dict(network=network, tokenizer=tokenizer, optimizer=optimizer, stream=stream)
    variables = run_snippet("reference.md", "DER++ with a Hugging Face classifier", **variables)

    logits = network.eval()(**tokenizer(texts[0], padding=True, return_tensors="pt")).logits
    assert (logits.argmax(1) == targets[0]).float().mean() > 0.8
    buffer, restored_buffer = variables["buffer"], variables["restored_buffer"]
    assert len(restored_buffer) == 500
    torch.testing.assert_close(restored_buffer.state_dict(), buffer.state_dict())


def test_sckd_loss_snippet_equals_loss_terms(tiny_encoder_path):
    torch.manual_seed(0)
    config = sckd.resolve_config(make_test_config(sckd, tiny_encoder_path, dropout_passes=1))
    model = sckd.Model(config, common.Encoder(config, "relation"))
    old_task, new_task, _ = common.load_tasks(config)
    sckd.learn_task(model, model.encoder.tokenizer(old_task.train), config)
    teacher, batch = copy.deepcopy(model).eval(), model.encoder.tokenizer(new_task.train)
    model.add_labels(common.group_by_label(batch))
    sckd.adapt(model, batch, replace(config, lr=1e-2), common.LossLogger())
    samples, sample_labels = sckd.create_triplet_samples(model.eval(), batch, 3)
    old_features = teacher.encoder.extract_features(batch)
    terms = sckd.loss_terms(model, teacher, batch, old_features, (samples, sample_labels), config)
    assert terms.pop("con").item() == 0 and min(terms.values()) > 1e-3
    old_weight = model.classifier.weight.detach().clone()

    variables = dict(model=model, teacher=teacher, samples=samples, sample_labels=sample_labels)
    variables["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    variables["stream"] = [(batch, model.encode_labels(batch))]
    variables = run_snippet("reference.md", "SCKD's losses in your own loop", **variables)
    assert variables["logits"].shape == (32, 8)
    torch.testing.assert_close(variables["terms"], terms)
    torch.testing.assert_close(variables["loss"], sckd.total_loss(config, **terms))
    assert not torch.equal(model.classifier.weight, old_weight)


def test_notebook_snippet_equals_a_run_and_writes_nothing(tiny_encoder_path, monkeypatch):
    sckd.train(make_test_config(sckd, tiny_encoder_path))
    shorten_sckd_training(monkeypatch)
    variables = run_snippet("reference.md", "In a notebook", tiny_encoder_path)
    expected_weights = read_checkpoint("out")["state"]["model"]
    assert are_weights_equal(variables["model"].state_dict(), expected_weights)
    stored_predictions = json.loads(Path("out/answers-0.json").read_bytes())["predicted"]
    assert variables["predictions"] == stored_predictions[:20]
    assert not Path("runs").exists()


def test_data_snippets_equal_training_and_predicting_on_files(tiny_encoder_path, monkeypatch):
    expected = sckd.train(make_test_config(sckd, tiny_encoder_path, out="runs/sckd", seeds=1))
    shorten_sckd_training(monkeypatch)
    results = run_snippet("your-data.md", "2. Train", tiny_encoder_path)["results"]
    assert results["mean"] == expected["mean"]
    weights = [read_checkpoint(out, 1)["state"]["model"] for out in ("runs/sckd", "runs/python")]
    assert are_weights_equal(*weights)

    variables = run_snippet("your-data.md", "3. Label new sentences")
    Path("new.txt").write_text(variables["texts"][0])
    [prediction] = sckd.predict(sckd.Config(out="runs/sckd"), "new.txt")
    assert variables["predictions"] == [prediction]
    assert (prediction["head"], prediction["tail"]) == ("Oslo", "Norway")


def test_package_installed_from_git_url_runs_outside_the_checkout(tiny_encoder_path):
    Path("source").mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE", *(f"{name}.py" for name in MODULES)):
        shutil.copy(ROOT / name, "source")
    git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        subprocess.run([*git, *arguments], check=True)
    url = "git+" + Path("source").resolve().as_uri()
    pip_options = ["--no-deps", "--no-index", "--no-build-isolation", "--quiet", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *pip_options, url], check=True)
    assert {path.stem for path in Path("site").glob("*.py")} == MODULES

    config = make_test_config(sckd, tiny_encoder_path)
    environment = os.environ | {"PYTHONPATH": "site", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "sckd", *format_flags(config)]
    subprocess.run(command, check=True, env=environment)
    sckd.train(replace(config, out="expected"))
    assert read_run_metrics("out") == read_run_metrics("expected")
    assert are_models_equal("out", "expected")
