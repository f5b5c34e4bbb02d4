"""What works on the host can be called from a function that torch.compile has taken."""

import pytest
import torch

import ctckit
from ctckit.compat import mxnet, openvino, pyctcdecode, torchaudio, warpctc

TOKENS = ["", "a", "b", " "]
VOCABULARY = ctckit.Vocabulary(TOKENS)
LABELS, LENGTHS, WIDTHS = torch.tensor([[1, 2, 0], [2, 2, 1]]), torch.tensor([6, 5]), torch.tensor([2, 3])


def streamed(x):
    stream = ctckit.BeamDecoder(VOCABULARY).stream()
    stream.feed(x[:, 0])
    return stream.best(), stream.finish()


CALLS = {
    "beam": lambda x: ctckit.BeamDecoder(VOCABULARY).decode(x, LENGTHS),
    "stream": streamed,
    "text": lambda x: ctckit.align_text(x[:, 0], "a b", VOCABULARY),
    "segments": lambda x: ctckit.align_segments(x[:, 0], ["a", "b"], VOCABULARY),
    "explain": lambda x: ctckit.explain(x, LABELS, LENGTHS // 3, WIDTHS),
    "mxnet": lambda x: mxnet.CTCLoss(x, LABELS).tolist(),
    "openvino": lambda x: openvino.ctc_loss(x.transpose(0, 1), LENGTHS, LABELS.repeat(1, 2), WIDTHS).tolist(),
    "warpctc": lambda x: warpctc.CTCLoss()(x, LABELS[LABELS > 0], LENGTHS, WIDTHS).tolist(),
    "pyctcdecode": lambda x: pyctcdecode.build_ctcdecoder(TOKENS).decode(x[:, 0].numpy()),
    "torchaudio": lambda x: torchaudio.ctc_decoder(None, ["-", "a", "b", "|"])(x.transpose(0, 1))[0][0].score,
}


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_step_gives_what_an_eager_one_does(name):
    def step(x):
        return CALLS[name](2 * x)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="eager")
    for x in torch.randn(2, 6, 2, 4):
        assert compiled(x) == step(x)
