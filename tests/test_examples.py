"""The examples, and the Python in the README and the docs, run as written."""

import doctest
import inspect
import itertools
import json
import re
import runpy
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import ctckit
from tests.helpers import optional, output_of, relative_error, start_python, unavailable
from tests.recognizer.test_model import LINE, MODEL

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


def run_page(page):
    """Runs a page's Python. A comment after `print(...)` is what it must print, with ... for any text."""
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
    lines = enumerate(source.splitlines(), 1)
    shown = {number: line.partition("  # ")[2] for number, line in lines if re.match(r" *print\(.*  # ", line)}
    printed = {}

    def record(*values):
        printed[inspect.currentframe().f_back.f_lineno] = " ".join(map(str, values))

    scope = {"print": record}
    exec(source, scope)
    for number, expected in shown.items():
        assert doctest.OutputChecker().check_output(expected, printed[number], doctest.ELLIPSIS), printed[number]
    return scope


def test_a_wrong_result_in_the_docs_would_be_noticed(tmp_path):
    (tmp_path / "page.md").write_text("```python\nprint(1 + 1)  # 3\n```")
    with pytest.raises(AssertionError, match="2"):
        run_page(tmp_path / "page.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs(page, tmp_path, monkeypatch, request, command):
    if "import pyopencl" in page.read_text("utf-8"):
        request.getfixturevalue("queue")  # skips where there is no driver
    shutil.copytree(MODEL, tmp_path / "model")
    shutil.copy(LINE, tmp_path / "line.png")
    monkeypatch.chdir(tmp_path)
    if page.name == "onnx.md":
        command("export", "model", "model.onnx")
    run_page(page)


def by_every_path(scores, target):
    """The CTC loss of `(T, C)` scores, as they are."""
    paths = itertools.product(range(scores.shape[1]), repeat=len(scores))
    paths = [path for path in paths if [label for label, _ in itertools.groupby(path) if label] == target]
    return -scores[torch.arange(len(scores)), torch.tensor(paths)].sum(1).logsumexp(0)


def test_the_losses_recipes():
    recipes, views = run_page(ROOT / "docs" / "loss.md"), torch.randn(2, 5, 1, 3, dtype=float, requires_grad=True)
    (first, second), priors = views[:, :4, 0].log_softmax(-1), torch.tensor([0.7, 0.2, 0.1], dtype=float).log()
    pulls = [(q.exp() * (q - p)).sum() for p, q in ((first, second.detach()), (second, first.detach()))]
    for got, want in (
        (recipes["with_priors"](views[0], [[2, 1]], [4], priors), by_every_path(first - 0.3 * priors, [2, 1])),
        (
            recipes["with_wildcard"](views[0], [[2, 3, 1]], [4]),
            by_every_path(torch.cat([first, torch.full((4, 1), -0.5)], 1), [2, 3, 1]),
        ),
        (
            recipes["consistent"](*views, [[1, 1]], [4]),
            (by_every_path(first, [1, 1]) + by_every_path(second, [1, 1]) + 0.2 * sum(pulls)) / 2,
        ),
    ):
        torch.testing.assert_close(
            *[(loss, torch.autograd.grad(loss, views, retain_graph=True)) for loss in (got, want)]
        )


def test_the_api_reference_is_whole_and_current():
    generator = runpy.run_path(ROOT / "docs" / "make_api.py")
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run python docs/make_api.py"
    public = {name for name in ctckit._NAMES if not inspect.ismodule(getattr(ctckit, name))}
    assert set(" ".join(generator["SECTIONS"].values()).split()) >= public


def test_wav2vec2_step_matches_the_stock_loss(real_data, tmp_path):
    archive = real_data("speech/librispeech-test-other.tar")
    try:
        from examples import finetune_wav2vec2 as example
    except ImportError as error:
        unavailable(str(error))
    try:
        model = example.Wav2Vec2ForCTC.from_pretrained(example.MODEL).eval()
        processor = example.Wav2Vec2Processor.from_pretrained(example.MODEL)
    except OSError:
        pytest.skip(f"{example.MODEL} cannot be downloaded")
    with tarfile.open(archive) as files:
        content = {Path(member.name).name: files.extractfile(member).read() for member in files if member.isfile()}
    rows = [row for name in content if name.endswith(".trans.txt") for row in content[name].decode().splitlines()]
    texts = dict(row.split(" ", 1) for row in rows)
    names = sorted((name for name in content if name.endswith(".flac")), key=lambda name: len(content[name]))[:12:4]
    for name in names:
        (tmp_path / name).write_bytes(content[name])
    recordings = [example.soundfile.read(tmp_path / name, dtype="float32")[0] for name in names]
    batch = example.make_batch(processor, recordings, [texts[Path(name).stem] for name in names], 16000)

    model.freeze_feature_encoder()
    trained = [
        weight for name, weight in model.named_parameters() if weight.requires_grad and "masked_spec" not in name
    ]
    losses = example.loss_of(model, **batch), model(**batch).loss
    ours, stock = (torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)]) for loss in losses)
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5) and relative_error(ours, stock) < 1e-4

    script = start_python(example.__file__, tmp_path / names[0], texts[Path(names[0]).stem])
    assert 0 < float(output_of(script).split()[-1]) < 1000


@pytest.mark.slow
def test_a_transducer_learns_spoken_digits(real_data):
    script = start_python(
        ROOT / "examples" / "transducer_digits.py", real_data("speech/fsdd-digits.tar.gz"), OMP_NUM_THREADS="1"
    )
    assert float(output_of(script).split()[-2]) < 10


@pytest.mark.slow
def test_a_flax_recogniser_trains_alike_with_either_import(real_data, tmp_path):
    with tarfile.open(real_data("ocr/ocr17-lines.tar.gz")) as whole, tarfile.open(tmp_path / "few.tar", "w") as few:
        for split, lines in (("train", 64), ("test", 4)):
            files = [member for member in whole if member.isfile() and f"/{split}/" in member.name]
            for member in sorted(files, key=lambda member: member.name)[: 2 * lines]:
                few.addfile(member, whole.extractfile(member))
    script = start_python(ROOT / "examples" / "train_flax.py", tmp_path / "few.tar", "3", OMP_NUM_THREADS="1")
    ours, stock = map(float, re.findall(r"loss (\S+),", output_of(script)))
    assert ours == pytest.approx(stock, rel=0.01) and ours < 200  # untrained, it is 336


def test_the_recipes_for_nemo_and_icefall():
    recipes, linear = run_page(ROOT / "docs" / "transducer.md"), torch.nn.Linear
    encoded, predicted, labelling = torch.randn(2, 9, 6), torch.randn(2, 3, 5), ([[1, 2], [3]], [9, 7], None)
    joint = torch.nn.ModuleDict(
        {"enc": linear(6, 8), "pred": linear(5, 8), "joint_net": torch.nn.Sequential(linear(8, 8))}
    )
    total = joint.enc(encoded)[:, :, None] + joint.pred(predicted)[:, None]
    logits, timing = joint.joint_net(total.relu()).split([5, 3], -1)
    for omega, timed in ((1, {}), (0, {"duration_logits": timing, "durations": [0, 1, 2], "sigma": 0.02})):
        found = recipes["nemo_loss"](
            joint.eval(), encoded.mT, predicted.mT, *labelling, durations=[0, 1, 2], omega=omega
        )
        torch.testing.assert_close(found, ctckit.transducer_loss(logits, *labelling, 4, "none", **timed).mean())

    joiner = torch.nn.ModuleDict({"encoder_proj": joint.enc, "decoder_proj": joint.pred, "output_linear": linear(8, 5)})
    wanted = ctckit.transducer_loss(joiner.output_linear(total.tanh()), *labelling, reduction="sum")
    torch.testing.assert_close(recipes["icefall_loss"](joiner, encoded, predicted, *labelling), wanted)


@pytest.mark.slow
@pytest.mark.xdist_group("parakeet")
def test_parakeet_is_fine_tuned_and_then_reads_held_out_digits_better(real_data, tmp_path, command):
    optional("transformers")
    with tarfile.open(real_data("speech/fsdd-digits.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for split, every in (("train", 17), ("test", 9)):
        clips = sorted(tmp_path.glob(f"fsdd/{split}/*.wav"))[::every]
        rows = [
            {"audio_filepath": str(clip), "text": clip.with_suffix(".gt.txt").read_text().strip()} for clip in clips
        ]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tuned = tmp_path / "tuned"
    output_of(start_python(ROOT / "examples" / "finetune_parakeet.py", tmp_path / "train.jsonl", tuned, "--epochs=8"))
    before, after = [
        json.loads(command("evaluate", model, tmp_path / "test.jsonl", "--loose", "--json").out)["word_errors"]
        for model in ("nvidia/parakeet-tdt-0.6b-v3", tuned)
    ]
    shutil.rmtree(tuned)  # 2.5 GB
    assert after < before


def test_resets_let_a_layer_recall_how_its_episode_began():
    train = runpy.run_path(ROOT / "examples" / "recall.py")["train"]
    assert train(uses_resets=True, updates=150) > 0.95 and train(uses_resets=False, updates=150) < 0.5
