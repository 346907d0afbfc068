import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from normlab.huggingface import NormlabCallback

pytestmark = pytest.mark.filterwarnings("ignore", "error::normlab.tracking.TrackingWarning")


def trainer(callback, folder, seed=0, **arguments):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))
    texts = [
        {"input_ids": each, "labels": each} for each in (torch.arange(32)[:, None] + torch.arange(8)) % 16
    ]
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    schedule = {"max_steps": 12, "logging_steps": 4, "eval_strategy": "steps", "learning_rate": 0.03}
    args = TrainingArguments(str(folder / str(seed)), seed=seed, **quiet, **schedule, **arguments)
    return Trainer(model, args, train_dataset=texts, eval_dataset=texts, callbacks=[callback])


def test_one_callback_reports_everything(client, name, tmp_path):
    callback = NormlabCallback(name)
    training = trainer(callback, tmp_path, 3, hub_token="hf_secret", gradient_accumulation_steps=2)
    training.train()

    run, series = client.run(callback.run.id), client.metrics(callback.run.id)
    logged = training.state.log_history
    assert (run.status, run.step, run.total_steps, run.seed) == ("succeeded", 12, 12, 3)
    assert sorted(series) == [
        "eval/loss",
        "train/epoch",
        "train/grad_norm",
        "train/learning_rate",
        "train/loss",
    ]
    assert series["train/loss"].values == [each["loss"] for each in logged if "loss" in each]
    assert run.score == min(each["eval_loss"] for each in logged if "eval_loss" in each)
    assert (run.parameters["learning_rate"], run.parameters["model"]["hidden_size"]) == (0.03, 16)
    assert "hf_secret" not in run.model_dump_json()
    history = client.activations(run.id)
    assert list(history.series["attention_logit_max"]) == ["model.layers.0.self_attn"]
    assert len(history.series["gradient_norm"]) == 3
    assert client.diagnosis(run.id).step == client.checkpoints(run.id)[0].step == 12


def test_seeds_are_one_variant_and_a_training_that_broke_off_has_failed(client, name, tmp_path):
    callback = NormlabCallback(name, diagnose=False, save=False)
    broken = trainer(callback, tmp_path, 0)
    broken.compute_loss = lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        broken.train()
    trainer(callback, tmp_path, 1).train()

    second, first = client.runs(limit=2)
    assert (first.status, second.status) == ("failed", "succeeded")
    assert first.parameters == second.parameters
