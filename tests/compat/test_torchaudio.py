import numpy as np
import pytest
import torch

from ctckit.compat.torchaudio import RNNTLoss, TokenSpan, ctc_decoder, forced_align, merge_tokens, rnnt_loss
from tests.helpers import array, relative_error
from tests.ngram.test_kenlm import BINARIES
from tests.transducer.cases import ragged


def test_paths_scores_and_spans(on):
    log_probs = (0.1 + 0.7 * torch.eye(3)[torch.tensor([[1, 2, 2, 0], [0, 1, 1, 1]])]).log()
    paths, scores = forced_align(on.put(log_probs, grad=True), on.put([[1, 2], [1, 0]], torch.int32), [4, 2], [2, 1])
    assert paths.tolist() == [[1, 2, 2, 0], [0, 1, 0, 0]] and paths.dtype == torch.int32
    np.testing.assert_allclose(scores.exp().cpu(), [[0.8] * 4, [0.8, 0.8, 1, 1]], rtol=1e-6)
    spans = merge_tokens(paths[0], scores[0].exp())
    assert (
        spans == [TokenSpan(1, 0, 1, pytest.approx(0.8)), TokenSpan(2, 1, 3, pytest.approx(0.8))] and len(spans[1]) == 2
    )
    assert forced_align(log_probs.numpy(), [[1, 2], [1]])[0].tolist() == [[1, 2, 2, 0], [0, 1, 1, 1]]


def test_mistakes(on):
    with pytest.raises(RuntimeError, match=r"sequence 0: the target needs 3 frames .* has 2"):
        forced_align(on.put(torch.zeros(1, 2, 3)), on.put([[1, 1]]))
    with pytest.raises(ValueError, match=r"log_probs must be shaped \[B, T, C\]"):
        forced_align(np.zeros((2, 3)), [[1]])
    with pytest.raises(ValueError, match="equally long"):
        merge_tokens([1, 2], [0.5])


def test_rnnt_loss_has_torchaudios_conventions(on):
    case = ragged(3, 7, 3, 5, torch.float64, blank=4)
    (logits, *labelling), (losses, gradient, _) = case.on(on, grad=True), case.exact(blank=4)
    for reduction, want in (("none", losses), ("sum", losses.sum()), ("mean", losses.mean())):
        np.testing.assert_allclose(array(RNNTLoss(reduction=reduction)(logits, *labelling)), want)
    for clamp, want in ((-1, gradient), (0.1, gradient.clip(-0.1, 0.1))):
        (got,) = torch.autograd.grad(rnnt_loss(logits, *labelling, clamp=clamp), logits)
        np.testing.assert_allclose(array(got), want / 3, atol=1e-13)
    logits = logits.detach().nan_to_num().requires_grad_()
    loss = rnnt_loss(logits.log_softmax(3) + 2, *labelling, reduction="sum", fused_log_softmax=False)
    assert loss.item() == pytest.approx(losses.sum() - 2 * (case.input_lengths + case.target_lengths).sum())
    np.testing.assert_allclose(array(torch.autograd.grad(loss, logits)[0]), gradient, atol=1e-13)
    assert rnnt_loss(logits + 2000, *labelling, fused_log_softmax=False).isnan()
    assert rnnt_loss(np.zeros((1, 2, 2, 2), np.float16), [[0]], [2], [1]).dtype == np.float16
    with pytest.raises(ValueError, match="logit_lengths of sequence 0 is 9"):
        rnnt_loss(logits, case.targets, [9, 1, 1], case.target_lengths)


@pytest.mark.parametrize("options", [{}, {"clamp": 0.05, "reduction": "sum"}, {"fused_log_softmax": False}], ids=str)
def test_rnnt_loss_against_torchaudio(on_cuda, options):
    theirs = pytest.importorskip("torchaudio.functional").rnnt_loss
    logits, *labelling = ragged(5, 40, 12, 33, blank=32).on(on_cuda)
    logits, labelling = logits.nan_to_num().requires_grad_(), [each.clamp(max=99).int() for each in labelling]
    labelling[0] %= 32
    place = "cpu" if "clamp" in options else "cuda"  # on a GPU torchaudio clamps only from below
    ours = rnnt_loss(logits, *labelling, **options)
    peers = theirs(*[each.to(place) for each in (logits, *labelling)], **options).cuda()
    torch.testing.assert_close(ours, peers, rtol=1e-5, atol=0)
    assert relative_error(*[torch.autograd.grad(loss, logits)[0] for loss in (ours, peers)]) < 2e-4


@pytest.mark.parametrize(
    "options, score",
    [
        ({"lexicon": None}, -0.2464),
        ({"word_score": 0.5}, 1.2538),
        ({"lm": BINARIES / "probing.bin", "lm_weight": 1.5, "sil_score": -0.25}, -6.9452),
    ],
)
def test_the_decoder_gives_what_torchaudio_2_11_does(tmp_path, options, score):
    (tmp_path / "lexicon").write_text("a a |\nb b |\nab a b |\nba b a |\ncab c a b |\n")
    noise = torch.tensor(np.random.default_rng(0).normal(size=(13, 5))).float()
    emissions = (6 * torch.eye(5)[[0, 4, 2, 2, 3, 1, 0, 3, 2, 1, 2, 1, 0]] + noise).log_softmax(1)
    decoder = ctc_decoder(**{"lexicon": tmp_path / "lexicon", "tokens": list("-|abc"), "beam_size": 500} | options)
    for chunk in emissions.split(4):
        decoder.decode_step(chunk)
    for best in (decoder(emissions[None])[0][0], decoder.get_final_hypothesis()[0]):
        assert "".join(decoder.idxs_to_tokens(best.tokens)) == "|cab|ba|a||"
        assert best.timesteps.tolist() == [0, 2, 3, 5, 6, 8, 9, 10, 11, 12, 14]
        assert best.words == ([] if "lexicon" in options else ["cab", "ba", "a"])
        assert best.score == pytest.approx(score, abs=0.003)  # its score takes in a few paths with more silences
