"""CTC prefix beam search, with n-gram language models, lexicons and hotwords."""

import copy
import math
import os
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ctckit.beam.hotwords import weighted
from ctckit.beam.language import UNITS, Language
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers, View
from ctckit.runtime.devices import NUMPY
from ctckit.runtime.frontends import as_array
from ctckit.text.ngram import NgramLM
from ctckit.text.results import Hypothesis
from ctckit.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ctckit.beam.search import Searches, Setup

WIDEST_BEAM = 1_000_000
_FEWEST_TOKENS = 32  # that pruning leaves in a frame, if they are within the threshold
_BATCH_BYTES = 256 << 20  # of beams at once


class BeamDecoder:
    """Finds the likeliest texts, summing over their alignments. Threads may share one, and it can be pickled.

    Hypotheses are ranked by `acoustic_score + lm_weight * lm_score + word_bonus * words + hotword bonuses`.

    Args:
        vocabulary: The tokens' names, as a `Vocabulary`, or as a list with the blank first.
        lm: An `NgramLM` or its path: of words, or of characters or other tokens.
        beam_size: How many prefixes are kept after each frame.
        lm_weight: Multiplies the model's natural logarithm.
        word_bonus: Added for each word, to offset the model's liking for few. It applies only with a model.
        lexicon: If given, the only words that may be written, besides the hotwords.
        hotwords: Words or phrases to favour, or a mapping of each to its own bonus.
        prune: If false, only `beam_size` limits the search.
        hotword_weight: The bonus for each whole match.
        token_threshold: Pruning drops classes this far below their frame's best. By default 5, and with a lexicon none.
        beam_threshold: Pruning drops prefixes this far below the best. By default 10, and 25 with a lexicon.
        lm_unit: `"word"` or `"token"`. By default it is told from the model's symbols.
        spelling_cost: What each character of a word that a word model lacks takes from `lm_score`. By default 0.6
            times the logarithm of the alphabet's size. With 0, such a word costs just `<unk>`.
        unknown_bonus: Added to `lm_score` along with each `<unk>`.
        sentence_marks: Whether the text begins at `<s>` and ends with `</s>`.

    Example:
        Each frame's best class is the blank, but three paths spell "a":

        >>> best, second = BeamDecoder(["<blank>", "a"]).decode(np.log([[0.65, 0.35]] * 2), nbest=2)
        >>> best.text, round(math.exp(best.score), 4), second.text
        ('a', 0.5775, '')
    """

    def __init__(
        self,
        vocabulary: Vocabulary | Iterable[str],
        *,
        lm: NgramLM | str | os.PathLike[str] | None = None,
        beam_size: int = 16,
        lm_weight: float = 0.5,
        word_bonus: float = 1.5,
        lexicon: Iterable[str] | None = None,
        hotwords: Iterable[str] | Mapping[str, float] | None = None,
        prune: bool = True,
        hotword_weight: float = 3.0,
        token_threshold: float | None = None,
        beam_threshold: float | None = None,
        lm_unit: str | None = None,
        spelling_cost: float | None = None,
        unknown_bonus: float = 0.0,
        sentence_marks: bool = True,
    ) -> None:
        self._vocabulary = vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary(vocabulary)
        self._lm = NgramLM.load(lm) if isinstance(lm, str | os.PathLike) else lm
        if not isinstance(self._lm, NgramLM | None):
            raise TypeError(f"lm must be an NgramLM or its path, not {type(lm).__name__}")
        if lm_unit is not None and lm_unit not in UNITS:
            raise ValueError(f"lm_unit must be 'word', 'token' or None, not {lm_unit!r}")
        self._beam_size, self._lm_weight = (
            _count("beam_size", beam_size, WIDEST_BEAM),
            _number("lm_weight", lm_weight, 0),
        )
        self._word_bonus = _number("word_bonus", word_bonus)
        words, phrases = _lexicon_words(lexicon), weighted(hotwords, _number("hotword_weight", hotword_weight))
        self._language = language = Language(self._vocabulary, self._lm, lm_unit, words, phrases)
        limits = {"token_threshold": token_threshold, "beam_threshold": beam_threshold}
        usual = {"token_threshold": 5, "beam_threshold": 10} if words is None else {"beam_threshold": 25}
        self._settings = language.settings | {
            name: _number(name, usual.get(name, math.inf) if limit is None else limit, 0, math.inf)
            if prune
            else math.inf
            for name, limit in limits.items()
        }
        begin, end, _ = self._lm._marks if self._lm is not None and sentence_marks else (-1, -1, -1)
        bonus, unknown_bonus = 0 if self._lm is None else self._word_bonus, _number("unknown_bonus", unknown_bonus)
        for name in ("unknown_shift", "unknown_outlook"):
            self._settings[name] = self._settings.get(name, 0) + unknown_bonus
        self._settings |= {
            "lm_weight": self._lm_weight,
            "word_bonus": bonus,
            "greatest_gain": max(bonus, 0) + language.greatest_hot_gain + self._lm_weight * max(unknown_bonus, 0),
            "spelling_cost": language.spelling_cost
            if spelling_cost is None
            else _number("spelling_cost", spelling_cost, 0),
            "beam_size": self._beam_size,
            "most_tokens": max(self._beam_size, _FEWEST_TOKENS) if prune and words is None else len(self._vocabulary),
            "prune": bool(prune),
            "blank": self._vocabulary.blank,
            "end": end,
        }
        self._first_lm_state = begin
        self._plan: Setup | None = None

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def lm(self) -> NgramLM | None:
        return self._lm

    @property
    def beam_size(self) -> int:
        return self._beam_size

    @property
    def lm_weight(self) -> float:
        return self._lm_weight

    @property
    def word_bonus(self) -> float:
        return self._word_bonus

    def decode(self, scores: Array, lengths: Integers = None, *, batch_first: bool = False, nbest: int = 1) -> list:
        """For each sequence, up to `nbest` `Hypothesis`, best first; for one sequence, its list.

        `scores` are logits or log-probabilities: `(T, B, C)`, `(B, T, C)` with `batch_first`, or `(T, C)`. Those on a
        GPU are copied to the host. The list is empty only if `-inf` scores leave a lexicon no path.
        """
        results = [[found for found, _ in each] for each in self._decode(scores, lengths, batch_first, nbest)]
        return results if np.ndim(scores) == 3 else results[0]

    def stream(self) -> "BeamStream":
        """A search of one sequence that takes its frames as they come."""
        return BeamStream(self)

    def _decode(
        self, scores: Array, lengths: Integers, batch_first: bool, nbest: int, number: int = 0
    ) -> list[list[tuple[Hypothesis, int]]]:
        """Also gives the model's last states. `number` is that of the first sequence, for errors."""
        nbest, view = _count("nbest", nbest, math.inf), self._view("scores", scores, batch_first)
        frames, sequences, _ = view.shape
        lengths = checks.sequence_lengths("lengths", lengths, sequences, frames)
        lengths = np.full(sequences, frames, np.int64) if lengths is None else lengths
        _warn_of_probabilities(view, lengths)
        at_once, results = max(_BATCH_BYTES // (2000 * self._beam_size + 400 * frames), 16), []
        for first in range(0, sequences, at_once):
            part = lengths[first : first + at_once]
            searches = self._searches(len(part), frames)
            address = view.address + first * view.strides[1] * view.owner.itemsize
            searches.advance(view._replace(address=address), part, True, number + first)
            results += [searches.hypotheses(sequence, nbest) for sequence in range(len(part))]
        return results

    def _searches(self, sequences: int, frames: int) -> "Searches":
        import ctckit.beam.search as search

        if self._plan is None:
            self._plan = search.Setup(self._vocabulary, self._language, self._settings, self._first_lm_state)
        return search.Searches(self._plan, sequences, frames)

    def _view(self, name: str, scores: Array, batch_first: bool) -> View:
        """On the host, and with halves widened, so that the kernel has only two forms to compile."""
        scores = checks.on_host(name, as_array(name, scores))
        scores = scores.astype(np.float32) if scores.dtype == np.float16 else scores
        view = checks.scores_view(name, scores, NUMPY, batch_first)
        self._vocabulary._check_classes(name, view.shape[2])
        return view


class BeamStream:
    """However the frames are split into chunks, the result is that of one `decode`. Threads may share one."""

    def __init__(self, decoder: BeamDecoder) -> None:
        self._decoder, self._searches = decoder, decoder._searches(1, 1024)
        self._dtype: str | None = None
        self._is_open = True
        self._turn = threading.Lock()  # the kernel rewrites the beam and may move the history, without the GIL

    def __getstate__(self) -> dict[str, object]:
        with self._turn:
            searches = copy.deepcopy(self._searches, {id(self._searches.plan): self._searches.plan})
            return {name: value for name, value in vars(self).items() if name != "_turn"} | {"_searches": searches}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _turn=threading.Lock())

    def feed(self, chunk: Array) -> None:
        """Takes the next `(T, C)` scores. Its time does not depend on how many came before."""
        view = self._decoder._view("chunk", chunk, False)
        if np.ndim(chunk) != 2:
            raise ValueError(f"chunk must be shaped (T, C), not {tuple(np.shape(chunk))}")
        lengths = np.array([view.shape[0]], np.int64)
        with self._turn:
            if not self._is_open:
                raise ValueError("this stream is finished, or was fed a bad frame; make another with decoder.stream()")
            if self._dtype is None and lengths[0]:
                _warn_of_probabilities(view, lengths)
                self._dtype = view.dtype
            self._is_open = False
            self._searches.advance(view, lengths, False)
            self._is_open = True

    def best(self) -> Hypothesis | None:
        """What `finish` would put first now. The stream goes on. None only if `decode` would give an empty list."""
        return next(iter(self._hypotheses(1)), None)

    def finish(self, nbest: int = 1) -> list[Hypothesis]:
        return self._hypotheses(_count("nbest", nbest, math.inf), closes=True)

    def _hypotheses(self, count: int, closes: bool = False) -> list[Hypothesis]:
        with self._turn:
            nothing = View(0, (0, 1, 1), (0, 0, 1), self._dtype or "float32", None)
            self._searches.advance(nothing, np.zeros(1, np.int64), True)
            self._is_open &= not closes
            return [found for found, _ in self._searches.hypotheses(0, count)]


def _number(name: str, value: object, least: float = -1e6, most: float = 1e6) -> float:
    if not isinstance(value, int | float | np.number) or not least <= value <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def _count(name: str, value: object, most: float) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1{f' to {most:,}' * (most < math.inf)}, not {value!r}")
    return int(value)


def _lexicon_words(lexicon: Iterable[str] | None) -> list[str] | None:
    if lexicon is None:
        return None
    if isinstance(lexicon, str | bytes | os.PathLike):
        raise TypeError("lexicon must be a list of words, not one string or a path")
    entries = list(lexicon)
    if not all(isinstance(entry, str) for entry in entries):
        raise TypeError("lexicon must hold only text")
    if not (words := [word for entry in entries for word in entry.lstrip("\ufeff").split()]):
        raise ValueError("lexicon has no words; pass None for an open vocabulary")
    return words


def _warn_of_probabilities(view: View, lengths: np.ndarray) -> None:
    if len(lengths) and lengths[0]:
        row = view.owner[0] if view.owner.ndim == 2 else view.owner[0, 0]
        if 0 <= row[0] <= 1 and len(row) > 1 and row.min() >= 0 and abs(row.sum() - 1) < 0.01:
            warnings.warn("these scores look like probabilities; pass logits or their logarithms", stacklevel=4)
