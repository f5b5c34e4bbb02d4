"""transformers' transducers after `accelerate`, against their own losses."""

import copy
import sys
import types

import pytest
import torch
from torch.testing import assert_close

import ctckit
from ctckit.transducer import reference
from tests.helpers import optional, output_of, relative_error, start_python
from tests.transducer_search.test_hugging_face import BLANK, PAD, features, tiny_model


def batch(kind="ParakeetForTDT", device="cpu"):
    padding = PAD if "TDT" in kind else BLANK
    labels = torch.tensor([[5, 6, 6, 9], [7, padding, padding, padding], [8, 4, padding, padding]], device=device)
    return features(device) | {
        "labels": labels,
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=BLANK),
    }


def trainable(kind="ParakeetForTDT", device="cpu"):
    model = tiny_model(kind, device).train()
    model.encoder.layerdrop = 0  # so that every parameter has a gradient
    return model


def step(model, inputs, **options):
    """Returns the output, and the loss with all gradients. The encoder's dropout is the same each time."""
    torch.manual_seed(1)
    model.zero_grad()
    output = model(**inputs, **options)
    (loss,) = [each for each in output if each.dim() == 0] if isinstance(output, tuple) else [output.loss]
    loss.backward()
    return output, torch.cat([loss.detach()[None], *[each.grad.flatten() for each in model.parameters()]])


@pytest.mark.parametrize("options", [{}, {"sigma": 0.05, "reduction": "mean_volume"}, {"return_dict": False}], ids=str)
def test_a_tdt_has_the_same_loss_and_gradients(on_hardware, options):
    model, inputs = trainable(device=on_hardware.device).double(), batch(device=on_hardware.device)
    inputs["input_features"] = inputs["input_features"].double()
    stock, want = step(model, inputs, **options)
    output, found = step(ctckit.accelerate(model), inputs, **options)
    assert relative_error(found, want) < 1e-5 and len(output) == len(stock) - 1  # theirs is in float32
    assert "return_dict" in options or output.logits is None
    assert step(ctckit.restore(model), inputs)[0].logits.shape[2] == 5


@pytest.mark.parametrize("kind", ["ParakeetForRNNT", "NemotronAsrStreamingForRNNT"])
def test_an_rnnt_needs_no_torchaudio(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    model, inputs = ctckit.accelerate(tiny_model(kind)), batch(kind)
    output, unfused = step(model, inputs)
    frames = model.get_audio_features(inputs["input_features"], inputs["attention_mask"]).attention_mask.sum(1)
    targets = [row[row != BLANK].tolist() for row in inputs["labels"]]
    losses = [
        reference.loss_and_gradients(logits[:count, : len(target) + 1], target, BLANK)[0]
        for logits, count, target in zip(output.logits.detach().numpy(), frames, targets, strict=True)
    ]
    assert output.loss.item() == pytest.approx(sum(losses) / 7)
    model.training = True  # and not its modules, whose dropout would differ
    output, fused = step(model, inputs)
    assert output.logits is None and relative_error(fused, unfused) < 1e-5


def test_under_autocast_and_gradient_checkpointing(on_hardware, monkeypatch):
    model, inputs = trainable(device=on_hardware.device), batch(device=on_hardware.device)
    model.gradient_checkpointing_enable()
    want = step(model, inputs)[1]
    assert relative_error(step(ctckit.accelerate(model), inputs)[1], want) < 2e-3  # a GPU's convolutions use TF32
    with torch.autocast(on_hardware.device.type, torch.bfloat16):
        own_loss = step(model, inputs)[0].loss.item()
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # oneDNN has no bfloat16 LSTM with AVX2 alone
        stock_loss = step(ctckit.restore(copy.deepcopy(model)), inputs)[0].loss.item()
    assert own_loss == pytest.approx(stock_loss, rel=0.02)


def test_a_joint_with_a_hook_and_a_loss_of_the_users_are_honoured():
    model, inputs = trainable(), batch()
    model.joint.head.register_forward_hook(lambda module, given, logits: logits.flip(-1) / 20)
    want = step(model, inputs)[1]
    output, found = step(ctckit.accelerate(model), inputs)
    assert output.logits is not None and relative_error(found, want) < 1e-5
    model.loss_function = lambda token_logits, **_: 0 * token_logits.sum() + 7
    assert model(**inputs).loss == 7


def test_trainer_takes_the_same_steps(tmp_path):
    transformers, _, inputs = optional("transformers"), optional("accelerate"), batch()
    rows = [{name: values[index] for name, values in inputs.items()} | {"unused": "text"} for index in range(3)]
    settings = {
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "optim": "sgd",
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **settings)
    stock = trainable()
    models, results = [stock, ctckit.accelerate(copy.deepcopy(stock))], []
    for model in models:
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        results.append((trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"], model.state_dict()))
    assert_close(*results, rtol=1e-4, atol=1e-4)


IN_TWO_PROCESSES = """
import sys, torch, ctckit
from tests.output_layer.test_hugging_face import batch, step, trainable
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
model, inputs = trainable(), {name: values[rank::2] for name, values in batch().items()}
want = step(model, inputs)[1][1:] / 2
torch.distributed.all_reduce(want)
shared = torch.nn.parallel.DistributedDataParallel(ctckit.accelerate(model))
for _ in range(2):
    output, found = step(shared, inputs)
    assert output.logits is None and (found[1:] - want).norm() < 1e-4 * want.norm()
"""


def test_under_ddp(tmp_path):
    optional("transformers")
    for process in [start_python("-c", IN_TWO_PROCESSES, rank, (tmp_path / "meeting").as_uri()) for rank in (0, 1)]:
        output_of(process)


def test_patch_torch_covers_torchaudios_loss(monkeypatch):
    functional = types.SimpleNamespace(rnnt_loss=lambda *_: "torchaudio's")
    monkeypatch.setitem(sys.modules, "torchaudio.functional", functional)
    logits, targets, lengths = (
        torch.randn(2, 5, 3, 4).half(),
        torch.ones(2, 2).int(),
        torch.tensor([[5, 4], [2, 1]]).int(),
    )
    with ctckit.patch_torch():
        loss = functional.rnnt_loss(logits, targets, *lengths)
    assert_close(loss, ctckit.transducer_loss(logits, targets, *lengths, -1, "none").mean().half())
    assert functional.rnnt_loss() == "torchaudio's"
