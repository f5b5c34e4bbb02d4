"""A plain torch model with GRUs, trained on spoken digits as it is and after `accelerate`, from the same weights.

The recordings are the Free Spoken Digit Dataset's (Zohar Jackson and contributors).
"""

import copy
import functools
import string
import tarfile
import wave

import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import ctckit
from benchmarks import DATA, timing

ARCHIVE = DATA / "speech" / "fsdd-digits.tar.gz"
LETTERS = "_" + string.ascii_lowercase
BANDS = 40
UNITS = 128
BATCH = 20
EPOCHS = 30


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(BANDS, UNITS, 2, bidirectional=True)
        self.classifier = torch.nn.Linear(2 * UNITS, len(LETTERS))
        self.loss = torch.nn.CTCLoss(zero_infinity=True)

    def forward(self, recordings):
        output, lengths = pad_packed_sequence(self.gru(pack_sequence(recordings, enforce_sorted=False))[0])
        return self.classifier(output).log_softmax(-1), lengths


def tables(device):
    if ARCHIVE.exists():
        yield "A torch model with GRUs, trained on spoken digits", map(compared, [device])


def read(split, device):
    """Each recording's log spectrum at 20 ms a frame, and its letters."""
    with tarfile.open(ARCHIVE) as archive:
        for name in sorted(name for name in archive.getnames() if f"/{split}/" in name and name.endswith(".wav")):
            with wave.open(archive.extractfile(name)) as sound:
                samples = torch.frombuffer(bytearray(sound.readframes(sound.getnframes())), dtype=torch.int16)
            power = torch.stft(samples.float(), 320, 160, window=torch.hann_window(320), return_complex=True).abs()
            bands = power[1:].square().T.unflatten(1, (BANDS, -1)).sum(2).log1p()
            text = archive.extractfile(name.replace(".wav", ".gt.txt")).read().decode().strip()
            yield ((bands - bands.mean()) / bands.std()).to(device), torch.tensor([*map(LETTERS.index, text)])


def train(model, examples, epochs):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    order = torch.Generator().manual_seed(0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * -(-len(examples) // BATCH))
    for _ in range(epochs):
        for batch in torch.randperm(len(examples), generator=order).split(BATCH):
            recordings, targets = zip(*[examples[index] for index in batch], strict=True)
            scores, lengths = model(recordings)
            model.loss(scores, torch.cat(targets), lengths, torch.tensor([*map(len, targets)])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


@torch.no_grad()
def percent_right(model, examples):
    scores, lengths = model([recording for recording, _ in examples])
    paths = [path[:length].unique_consecutive() for path, length in zip(scores.argmax(2).T.cpu(), lengths, strict=True)]
    right = [path[path > 0].equal(target) for path, (_, target) in zip(paths, examples, strict=True)]
    return 100 * sum(right) / len(right)


def compared(device):
    training, held_out = ([*read(split, device)] for split in ("train", "test"))
    theirs = Model()
    models = ctckit.accelerate(copy.deepcopy(theirs)), theirs
    for model in models:
        train(copy.deepcopy(model).to(device), training[: 5 * BATCH], 1)  # loads the kernels
    runs = [functools.partial(train, model.to(device), training, EPOCHS) for model in models]
    own, peer = (timing.once(run, device) / 1e6 for run in runs)
    right = [percent_right(model, held_out) for model in models]
    return {"s": own, "torch s": peer, "speed ×": peer / own, "% right": right[0], "torch % right": right[1]}
