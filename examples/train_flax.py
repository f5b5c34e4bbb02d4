"""Trains a flax line recogniser twice, with two imports changed, and prints each run's time and character errors.

    python examples/train_flax.py ocr17-lines.tar.gz [EPOCHS]

The archive has `train` and `test` folders of line images, each beside a `.gt.txt` file with its text, as cut from
OCR17 (Simon Gabay, 2020). It needs flax, optax, pillow and rapidfuzz, and no torch.
"""

import itertools
import sys
import tarfile
import time

import flax.nnx
import numpy as np
import optax
from flax import nnx
from PIL import Image, ImageOps
from rapidfuzz.distance import Levenshtein

import ctckit.compat.flax
import ctckit.compat.optax

IMPORTS = {
    "ctckit": (ctckit.compat.flax.Bidirectional, ctckit.compat.optax.ctc_loss),
    "flax and optax": (flax.nnx.Bidirectional, optax.ctc_loss),
}
HEIGHT = 32
COLUMNS = 4
FRAMES = 160
LABELS = 64
UNITS = 128
BATCH = 16


def read(path, split):
    """Each line's frames, of a few columns each, and its text. A line too wide for FRAMES is squeezed."""
    with tarfile.open(path) as archive:
        files = {member.name: archive.extractfile(member) for member in archive if f"/{split}/" in member.name}
        for name in [name for name in files if name.endswith(".png")]:
            image = ImageOps.autocontrast(Image.open(files[name]).convert("L"))
            frames = min(FRAMES, round(1.4 * HEIGHT * image.width / image.height / COLUMNS))
            ink = 1 - np.asarray(image.resize((COLUMNS * frames, HEIGHT)), "float32") / 255
            text = files[name.replace(".png", ".gt.txt")].read().decode().strip()
            yield ((ink - ink.mean()) / ink.std()).T.reshape(frames, -1), text


def padded(rows, width):
    """One array, so that every batch has the same shape and is compiled once, and the rows' lengths."""
    result = np.zeros((len(rows), width, *rows[0].shape[1:]), rows[0].dtype)
    for place, row in zip(result, rows, strict=True):
        place[: len(row)] = row
    return result, np.array([*map(len, rows)])


class Recogniser(nnx.Module):
    def __init__(self, classes, bidirectional):
        rngs = nnx.Rngs(0)
        self.features = nnx.Conv(HEIGHT * COLUMNS, UNITS, 3, rngs=rngs)
        self.lstm = bidirectional(*[nnx.RNN(nnx.OptimizedLSTMCell(UNITS, UNITS, rngs=rngs)) for _ in range(2)])
        self.classifier = nnx.Linear(2 * UNITS, classes, rngs=rngs)

    def __call__(self, frames, lengths):
        return self.classifier(self.lstm(nnx.relu(self.features(frames)), seq_lengths=lengths))


def train(model, ctc_loss, arrays, epochs):
    """Returns the mean loss of the last epoch."""
    batches = len(arrays[0]) // BATCH
    order = np.random.default_rng(0)
    schedule = optax.cosine_onecycle_schedule(epochs * batches, 6e-3, 0.1)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, frames, lengths, labels, counts):
        paddings = np.arange(FRAMES) >= lengths[:, None], np.arange(LABELS) >= counts[:, None]
        loss, gradients = nnx.value_and_grad(
            lambda model: ctc_loss(model(frames, lengths), 1.0 * paddings[0], labels, 1.0 * paddings[1]).mean()
        )(model)
        optimizer.update(model, gradients)
        return loss

    step = nnx.cached_partial(step, model, optimizer)
    for _ in range(epochs):
        chosen = order.permutation(len(arrays[0]))[: batches * BATCH].reshape(batches, BATCH)
        losses = [step(*[array[batch] for array in arrays]) for batch in chosen]
    return np.mean(losses)


def percent_wrong(model, lines, letters):
    frames, lengths = padded([frames for frames, _ in lines], FRAMES)
    paths = np.asarray(nnx.jit(Recogniser.__call__)(model, frames, lengths).argmax(2))
    errors = 0
    for path, length, (_, text) in zip(paths, lengths, lines, strict=True):
        errors += Levenshtein.distance("".join(letters[best] for best, _ in itertools.groupby(path[:length])), text)
    return 100 * errors / sum(len(text) for _, text in lines)


def main(path, epochs=12):
    lines = [(frames, text) for frames, text in read(path, "train") if len(text) <= min(LABELS, len(frames) / 1.2)]
    held_out = [*read(path, "test")]
    letters = ["", *sorted({letter for _, text in lines for letter in text})]
    labels = [np.array([*map(letters.index, text)]) for _, text in lines]
    arrays = *padded([frames for frames, _ in lines], FRAMES), *padded(labels, LABELS)
    for name, (bidirectional, ctc_loss) in IMPORTS.items():
        model = Recogniser(len(letters), bidirectional)
        start = time.perf_counter()
        loss = train(model, ctc_loss, arrays, int(epochs))
        seconds = time.perf_counter() - start
        wrong = percent_wrong(model, held_out, letters)
        print(f"{name}: {seconds:.0f} s, loss {loss:.2f}, {wrong:.1f} % character errors", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
