"""Trains a small transducer to spell spoken digits, and prints its word error rate.

    python examples/transducer_digits.py fsdd-digits.tar.gz

The archive has `train` and `test` folders of 8 kHz WAV files, each beside a `.gt.txt` file with its word, as in
the Free Spoken Digit Dataset (Zohar Jackson and contributors).
"""

import string
import sys
import tarfile
import wave

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import ctckit

LETTERS = "_" + string.ascii_lowercase  # the blank, which also starts every target
BANDS = 32
STACKED = 3
UNITS = 96
BATCH = 20
EPOCHS = 50


def log_mel(samples):
    """A frame every 10 ms."""
    power = torch.stft(samples, 256, 80, window=torch.hann_window(256), return_complex=True).abs().square()
    mels = torch.log1p(torch.linspace(0, 4000, 129) / 700)
    filters = (1 - (mels[:, None] / mels[-1] * (BANDS + 1) - torch.arange(1, BANDS + 1)).abs()).clamp(min=0)
    bands = (power.T @ filters).log1p()
    return (bands - bands.mean()) / bands.std()


def read(path, split):
    with tarfile.open(path) as archive:
        files = {member.name: archive.extractfile(member) for member in archive if f"/{split}/" in member.name}
        for name in [name for name in files if name.endswith(".wav")]:
            with wave.open(files[name]) as sound:
                samples = torch.frombuffer(bytearray(sound.readframes(sound.getnframes())), dtype=torch.int16)
            word = files[name.replace(".wav", ".gt.txt")].read().decode().strip()
            yield log_mel(samples.float()), torch.tensor([*map(LETTERS.index, word)])


def distorted(frames):
    """Faster or slower, and with a few bands hidden."""
    length = int(len(frames) * (0.8 + 0.4 * torch.rand(())))
    band = torch.randint(BANDS, ())
    frames = functional.interpolate(frames.T[None], length, mode="linear")[0].T
    frames[:, band : band + 4] = 0
    return frames + 0.1 * torch.randn_like(frames)


class Transducer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = ctckit.nn.LSTM(STACKED * BANDS, UNITS, 2, batch_first=True, dropout=0.2, bidirectional=True)
        self.embedding = torch.nn.Embedding(len(LETTERS), 32)
        self.predictor = ctckit.nn.LSTM(32, 2 * UNITS, batch_first=True)
        self.joint = torch.nn.Linear(2 * UNITS, len(LETTERS))

    def encode(self, recordings):
        stacked = [frames.unfold(0, STACKED, STACKED).flatten(1) for frames in recordings]
        lengths = [len(frames) for frames in stacked]
        return self.encoder(pad_sequence(stacked, batch_first=True), lengths=lengths)[0], lengths

    def loss(self, recordings, words):
        encoded, lengths = self.encode(recordings)
        targets = pad_sequence(words, batch_first=True)
        predicted, _ = self.predictor(self.embedding(functional.pad(targets, (1, 0))))
        return ctckit.joint_transducer_loss(
            encoded, predicted, self.joint.weight, self.joint.bias, targets, lengths, [*map(len, words)], fastemit=0.1
        )

    @torch.no_grad()
    def transcribe(self, recordings):
        """Returns each recording's letters."""
        decoder = ctckit.TransducerDecoder(
            LETTERS, embedding=self.embedding, predictor=self.predictor, joint=self.joint
        )
        return decoder.tokens(*self.encode(recordings)).tolist()


def main(path):
    torch.manual_seed(0)
    training = [*read(path, "train")]
    held_out = [*read(path, "test")]
    model = Transducer()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, EPOCHS * -(-len(training) // BATCH))
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(training)).split(BATCH):
            recordings, words = zip(*[training[index] for index in batch], strict=True)
            model.loss([*map(distorted, recordings)], words).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.eval()
    recordings, words = zip(*held_out, strict=True)
    wrong = sum(read != word.tolist() for read, word in zip(model.transcribe(recordings), words, strict=True))
    print(f"word errors: {100 * wrong / len(held_out):.1f} %")


if __name__ == "__main__":
    main(sys.argv[1])
