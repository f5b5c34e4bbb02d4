import numpy as np
import pytest
import torch

from ctckit.compat.torchaudio import TokenSpan, forced_align, merge_tokens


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
