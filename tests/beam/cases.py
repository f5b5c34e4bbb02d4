import numpy as np

from ctckit import Vocabulary

LETTERS = Vocabulary("_ abcdrt,")


def spelled(path, vocabulary=LETTERS, sureness=0.99):
    """Log-probabilities with a frame for each token. A pair of tokens is a frame that the first narrowly wins."""
    probabilities = np.full((len(path), len(vocabulary)), (1 - sureness) / (len(vocabulary) - 1))
    for row, step in zip(probabilities, path, strict=True):
        for token, share in zip(step, (0.55, 0.45), strict=True) if isinstance(step, tuple) else [(step, 1)]:
            row[vocabulary.tokens.index(token)] = sureness * share
    return np.log(probabilities)


def emissions(real_data):
    with np.load(real_data("speech/wav2vec2-emissions.npz")) as file:
        utterances = np.split(file["logits"].astype(np.float32), np.cumsum(file["lengths"])[:-1])
        return utterances, Vocabulary(file["vocab"].tolist()), file["references"].tolist()
