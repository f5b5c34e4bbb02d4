import itertools

import numpy as np
import pytest

from ctckit import Vocabulary, align_segments
from ctckit.align import lines as search
from tests.align.transcripts import faulty, mistakes
from tests.beam.cases import emissions, spelled

SPEECH = Vocabulary(["_", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"])


def best_score(scores, lines, penalty):
    """Over every choice of lines, by the textbook recursion in which the blank before a line may pass over speech."""
    best = -np.inf
    for chosen in itertools.product([False, True], repeat=len(lines)):
        states, optional = ["gap"], set()  # a gap between lines that follow each other need not take a frame
        for index in itertools.compress(range(len(lines)), chosen):
            optional |= {len(states) - 1} if index and chosen[index - 1] else set()
            states += [*[each for label in lines[index] for each in (label, 0)][:-1], "gap"]
        values = np.array([0.0] + [-np.inf] * (len(states) - 1))
        for row in scores:
            before, values = values, values.copy()
            for at, state in enumerate(states):
                jumps = at > 1 and (states[at - 1] == 0 or at - 1 in optional) and states[at - 2] != state
                values[at] = before[max(at - 1 - jumps, 0) : at + 1].max()
                values[at] += max(row[0], -penalty) if state == "gap" else row[state]
        best = max(best, values[-2:].max() - penalty * chosen.count(False))
    return best


@pytest.mark.parametrize("choice_bytes", [1 << 20, 60, 0])
@pytest.mark.parametrize("seed", range(8))
def test_the_path_is_the_best_however_it_is_split(monkeypatch, seed, choice_bytes):
    monkeypatch.setattr(search, "CHOICE_BYTES", choice_bytes)
    rng = np.random.default_rng(seed)
    lines = [rng.integers(1, 4, rng.integers(1, 14)).tolist() for _ in range(4)]
    said = [label for line in lines if rng.random() < 0.6 for label in [*line, 0, rng.integers(4)] for _ in range(2)]
    said = [1, *said, 0] if seed % 2 else [1, *said][: max(len(said) - 3, 1)]  # the second ends with a line
    scores = (3 * np.eye(4)[said] + rng.normal(size=(len(said), 4))).astype("f4")
    scores -= scores.max(1, keepdims=True)
    own = search.Search(scores, np.zeros(len(scores)), lines, 0, 1.5)
    states, gaps = own.best_path(lambda share: None), 2 * np.cumsum([0, *map(len, lines)])
    each = scores[np.arange(len(scores)), np.where(states & 1, own.target[states >> 1], 0)].astype(float)
    total = np.where(np.isin(states, gaps), each.clip(-1.5), each).sum() - 1.5 * (~np.isin(gaps[:-1] + 1, states)).sum()
    assert total == pytest.approx(best_score(scores.astype(float), lines, 1.5)) and (np.diff(states) >= 0).all()


def test_lines_without_labels_and_with_wildcards():
    scores = spelled("ONE|TWO" + "_" * 20 + "TEN|CATS|SAT|UP" + "_" * 20 + "SO|MUCH|MORE", SPEECH)
    found = align_segments(scores, ["", "10 cats sat 2", "—", "never said here"], SPEECH)
    assert [(each.start, each.end, each.spoken) for each in found] == [(0, 0, 0), (27, 42, 1), *[(42, 42, 0)] * 2]
    assert [(word.text, word.start, word.wildcard) for word in found[1].words][:2] == [("10", 27, 1), ("cats", 31, 0)]
    assert align_segments(scores, [], SPEECH) == [] and not align_segments(scores[:0], ["a"], SPEECH)[0].spoken


def test_a_line_of_wildcards_is_not_found_and_takes_nothing_from_its_neighbours():
    scores = spelled("ONE|TWO" + "_" * 20 + "SOME|OTHER|SPEECH" + "_" * 20 + "THE|END", SPEECH)
    found = align_segments(scores, ["One two", "Это не то", "♪ ♪", "e 1 2", "the end", "42"], SPEECH)
    assert [each for each in found if each.spoken] == align_segments(scores, ["One two", "the end"], SPEECH)


def test_lines_that_touch_each_other_and_both_ends():
    found = align_segments(spelled("ONETWO|THE|END", SPEECH), ["One", "two", "Big quiz", "the end", "Fizz"], SPEECH)
    assert [(each.start, each.end) for each in found if each.spoken] == [(0, 3), (3, 6), (7, 14)]


def test_bad_arguments():
    with pytest.raises(TypeError, match="splitlines"):
        align_segments(np.zeros((3, 28)), "a\nb", SPEECH)
    with pytest.raises(ValueError, match="frame 1 holds NaN"):
        align_segments(np.array([[0.0] * 28, [np.nan] * 28]), ["a"], SPEECH)


@pytest.fixture(scope="module")
def joined(real_data):
    utterances, vocabulary, references = emissions(real_data)
    return np.concatenate(utterances), vocabulary, references, list(map(len, utterances))


@pytest.mark.parametrize("seed", range(6))
def test_a_faulty_transcript_of_real_speech(joined, monkeypatch, seed):
    monkeypatch.setattr(search, "CHOICE_BYTES", 1 << 20)
    scores, vocabulary, references, lengths = joined
    lines, shares = faulty(references, seed), []
    scores = scores / 3 if seed % 2 else scores  # as from a less certain model
    found = align_segments(scores, [text for text, _ in lines], vocabulary, progress=shares.append)
    assert mistakes(lines, [(each.start, each.end) if each.spoken else None for each in found], lengths) <= 1
    assert shares == sorted(shares) and len(shares) > 9


def test_scores_tell_good_lines_from_those_with_wrong_words(joined):
    scores, vocabulary, references, _ = joined
    assert all(each.score >= -1 for each in align_segments(scores, references, vocabulary))
    lines = [text.replace(" ", " QUITE ANOTHER THING ", at % 2) for at, text in enumerate(references)]
    kept = [each.score >= -1 for each in align_segments(scores, lines, vocabulary)]
    assert not any(kept[1::2]) and sum(kept[::2]) > 20  # added words can take a short neighbour's speech
