"""CTC prefix beam search, with n-gram language models, lexicons and hotwords."""

import math
import os
import threading
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ctckit.beam import batches, model_folder, released
from ctckit.beam.cuda import Pruning
from ctckit.beam.hotwords import HOTWORD_WEIGHT, Hotwords
from ctckit.beam.language import Favoured
from ctckit.beam.lexicon import Lexicon
from ctckit.beam.scoring import Limits, Scoring, TextOptions
from ctckit.runtime import checks
from ctckit.runtime.arrays import Array, Integers
from ctckit.runtime.spares import Spares
from ctckit.runtime.untraced import untraced
from ctckit.text.ngram import NgramLM
from ctckit.text.results import Hypothesis
from ctckit.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ctckit.beam.searches import Searches, Setup

WIDEST_BEAM = 1_000_000
_FEWEST_TOKENS = 32  # that pruning leaves in a frame, if they are within the threshold
_BATCH_BYTES = 256 << 20  # of beams at once
_SPARES = Spares()
_PICKLE_VERSION = 1


@untraced
class BeamDecoder:
    """Finds the likeliest texts, summing over their alignments. Threads may share one, and it can be pickled.

    Hypotheses are ranked by `acoustic_score + lm_weight * lm_score + word_bonus * words + hotword bonuses`.

    Args:
        vocabulary: The tokens' names, as a `Vocabulary`, or as a list with the blank first.
        lm: An `NgramLM` or its path: of words, or of characters, other tokens or their ids.
        beam_size: How many prefixes are kept after each frame.
        lm_weight: Multiplies the model's natural logarithm.
        word_bonus: Added for each word, to offset the model's liking for few. It applies only with a model.
        lexicon: If given, the only words that may be written, besides the hotwords. A mapping gives each word's
            spelling in tokens, such as `"r eh d"`, or a list of spellings.
        hotwords: Words or phrases to favour, or a mapping of each to its own bonus.
        prune: If false, only `beam_size` limits the search.
        hotword_weight: The bonus for each whole match.
        token_threshold: Pruning drops classes this far below their frame's best. By default 5, and with a lexicon none.
        beam_threshold: Pruning drops prefixes this far below the best. By default 10, and 25 with a lexicon.
        lm_unit: `"word"`, `"token"`, or `"id"` for symbols that are `chr(100 + class)`. By default it is told from the
            model's symbols.
        spelling_cost: What each character of a word that a word model lacks takes from `lm_score`. By default 0.6
            times the logarithm of the alphabet's size. With 0, such a word costs just `<unk>`.
        unknown_bonus: Added to `lm_score` along with each `<unk>`.
        sentence_marks: Whether the text begins at `<s>` and ends with `</s>`.
        allowed: The classes that may be written, by index or by token. The blank always may.

    Example:
        Each frame's best class is the blank, but three paths spell "a":

        >>> import numpy as np
        >>> best, second = BeamDecoder(["<blank>", "a"]).decode(np.log([[0.65, 0.35]] * 2), nbest=2)
        >>> best.text, round(math.exp(best.score), 4), second.text
        ('a', 0.5775, '')
    """

    _setup: "Setup | None" = None

    def __init__(
        self,
        vocabulary: Vocabulary | Iterable[str],
        *,
        lm: NgramLM | str | os.PathLike[str] | None = None,
        beam_size: int = 16,
        lm_weight: float = 0.5,
        word_bonus: float = 1.5,
        lexicon: Lexicon = None,
        hotwords: Hotwords = None,
        prune: bool = True,
        hotword_weight: float = HOTWORD_WEIGHT,
        token_threshold: float | None = None,
        beam_threshold: float | None = None,
        lm_unit: str | None = None,
        spelling_cost: float | None = None,
        unknown_bonus: float = 0.0,
        sentence_marks: bool = True,
        allowed: Integers | Iterable[int | str] = None,
    ) -> None:
        own_vocabulary = vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary(vocabulary)
        tokens = own_vocabulary.tokens
        if own_vocabulary is not vocabulary and tokens[0] and tokens.count("") == 1:
            advice = f"if it is the empty token, pass Vocabulary(tokens, blank={tokens.index('')})"
            warnings.warn(f"the blank is taken to be {tokens[0]!r}; {advice}", stacklevel=3)
        options = TextOptions(
            lm=lm,
            lm_weight=lm_weight,
            word_bonus=word_bonus,
            lexicon=lexicon,
            hotwords=hotwords,
            hotword_weight=hotword_weight,
            lm_unit=lm_unit,
            spelling_cost=spelling_cost,
            unknown_bonus=unknown_bonus,
            sentence_marks=sentence_marks,
            allowed=allowed,
        ).checked(own_vocabulary)
        size = checks.count("beam_size", beam_size, most=WIDEST_BEAM)
        usual = Limits(size, max(size, _FEWEST_TOKENS), token_threshold=5, beam_threshold=10, prune=bool(prune))
        if lexicon is not None:
            usual = usual._replace(most_tokens=len(tokens), token_threshold=math.inf, beam_threshold=25)
        self._scoring = Scoring(own_vocabulary, options, usual.overruled(token_threshold, beam_threshold, len(tokens)))
        arguments = {"vocabulary": own_vocabulary, "beam_size": size, "prune": bool(prune), **options._asdict()}
        arguments |= {"token_threshold": token_threshold, "beam_threshold": beam_threshold}
        self._origin: dict[str, Any] = {"arguments": arguments}  # what a pickle needs to make it again

    @classmethod
    def load(cls, model: str | os.PathLike[str], **options: Any) -> "BeamDecoder":
        """Makes a decoder with the tokens, the language model and the weights of a Hugging Face folder or name.

        `options` are `BeamDecoder`'s, and overrule what it carries.
        """
        folder = model_folder.folder_of(model)
        carried = model_folder.options(folder)
        if folder is None or not carried:
            raise ValueError(f"{model} carries no language model, which would be in its folder {model_folder.FOLDER}")
        labels = model_folder.labels(folder)
        return cls(Vocabulary(labels, blank=labels.index("")), **carried | options)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._scoring.vocabulary

    @property
    def lm(self) -> NgramLM | None:
        return self._scoring.lm

    @property
    def beam_size(self) -> int:
        return int(self._scoring.settings["beam_size"])

    @property
    def lm_weight(self) -> float:
        return self._scoring.settings["lm_weight"]

    @property
    def word_bonus(self) -> float:
        return self._scoring.word_bonus

    def decode(
        self,
        scores: Array,
        lengths: Integers = None,
        *,
        batch_first: bool = False,
        nbest: int = 1,
        hotwords: Hotwords | Iterable[Hotwords] = None,
    ) -> list:
        """Returns for each sequence up to `nbest` `Hypothesis`, best first; for one sequence, its list.

        The list is empty only if `-inf` scores leave a lexicon no path.

        Args:
            scores: Logits or log-probabilities: `(T, B, C)`, `(B, T, C)` with `batch_first`, `(T, C)`, or a list of
                `(T, C)` arrays of any lengths. One tensor on a GPU is pruned there, and the search runs on the host.
            lengths: Frames in use; None means all.
            batch_first: Whether the batch axis of `scores` comes before time.
            nbest: How many texts to give.
            hotwords: In place of the decoder's own, for this call: one list or mapping, or one for each sequence.
        """
        found, is_single = self._search(scores, lengths, batch_first, nbest, hotwords)
        results = [[each.hypothesis for each in best] for best in found]
        return results[0] if is_single else results

    def stream(self, hotwords: Hotwords = None) -> "BeamStream":
        """Starts a search of one sequence that takes its frames as they come. `hotwords` replace the decoder's own."""
        return BeamStream(self, hotwords)

    def tune(self, scores: Iterable[Array], references: Iterable[str]) -> "BeamDecoder":
        """Returns a copy with the `lm_weight` and `word_bonus` that make the fewest errors on these `(T, C)` scores.

        It decodes them about 90 times, and counts word errors, or those of characters where there are no spaces. Use
        texts that neither model was trained on.
        """
        if self.lm is None:
            raise ValueError("there is nothing to tune without a language model")
        batch = batches.read("scores", list(scores), self.vocabulary)
        texts = [references] if isinstance(references, str) else list(references)
        if batch.is_single or not len(texts) == len(batch.lengths) > 0:
            raise ValueError(f"scores must be a list of (T, C) arrays, one for each of the {len(texts)} references")
        tuned = self._scoring.tuned(texts, lambda scoring: self._scored_by(scoring)._decode(batch, nbest=1))
        return self._scored_by(tuned)

    def _with(self, **settings: float) -> "BeamDecoder":
        """Returns a copy that shares the tables, with other values for some of the kernel's settings."""
        return self._scored_by(self._scoring.changed(**settings))

    def _scored_by(self, scoring: Scoring) -> "BeamDecoder":
        """Returns a copy that ranks its texts by a changed copy of this decoder's scoring."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _scoring=scoring, _setup=None)
        return other

    def __copy__(self) -> "BeamDecoder":
        return self._scored_by(self._scoring)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **self._origin, "changes": self._scoring.changes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            state = released.decoder_state(state)
        if "released" in state:
            self._origin = {"released": state["released"]}
            self._scoring = released.scoring_of(state["released"])
        else:
            BeamDecoder.__init__(self, **state["arguments"])
        self._scoring = self._scoring.changed(**state["changes"])

    def _search(
        self, scores: Array, lengths: Integers, batch_first: bool, nbest: int, hotwords: Any
    ) -> tuple[list[list[batches.Found]], bool]:
        """Returns each sequence's best, and whether one sequence was given bare."""
        pruning = Pruning(self._scoring.settings["token_threshold"], self._scoring.allowed)
        batch = batches.pruned(scores, lengths, batch_first, self.vocabulary, pruning)
        if batch is None:
            batch = batches.read("scores", scores, self.vocabulary, lengths, batch_first)
        return self._decode(batch, nbest, hotwords), batch.is_single

    def _decode(self, batch: batches.Batch, nbest: int, hotwords: Any = None) -> list[list[batches.Found]]:
        """Searches the sequences, as many at a time as memory allows, and returns the best of each."""
        nbest = checks.count("nbest", nbest)
        sequences = len(batch.lengths)
        frames = max([0, *batch.lengths.tolist()])
        favoured = self._scoring.favour(hotwords, sequences)
        results = []
        at_once = max(_BATCH_BYTES // (2000 * self.beam_size + 400 * frames), 16)
        for first in range(0, sequences, at_once):
            part = batch._replace(layout=batch.layout[:, first : first + at_once])
            searches = self._searches(len(part.lengths), frames, favoured, first, _SPARES)
            searches.advance(part, finish=True)
            results += searches.hypotheses(nbest)
            searches.give_back(_SPARES)
        return results

    def _searches(self, sequences: int, frames: int, favoured: Favoured, first: int, spares: Spares) -> "Searches":
        """Begins that many searches. The kernels are imported only now, since that takes a while."""
        from ctckit.beam.searches import Searches, Setup

        if self._setup is None:
            self._setup = Setup(self._scoring)
        return Searches(self._setup, sequences, frames, favoured, first, spares)


@untraced
class BeamStream:
    """A search of one sequence that takes its frames as they come. Threads may share one, and it can be pickled.

    However the frames are split into chunks, the result is that of one `decode`.
    """

    def __init__(self, decoder: BeamDecoder, hotwords: Hotwords = None) -> None:
        self._decoder = decoder
        self._searches = self._begin(decoder._scoring.favour(hotwords, sequences=1))
        self._dtype: str | None = None
        self._is_open = True
        self._turn = threading.Lock()  # the kernel rewrites the beam and may move the history, without the GIL

    def _begin(self, favoured: Favoured) -> "Searches":
        return self._decoder._searches(sequences=1, frames=1024, favoured=favoured, first=0, spares=Spares())

    def __getstate__(self) -> dict[str, Any]:
        with self._turn:
            return {
                "version": _PICKLE_VERSION,
                "decoder": self._decoder,
                "hotwords": self._searches.favoured._asdict(),  # as tables, since the beam holds their states
                "arrays": self._searches.saved(),
                "dtype": self._dtype,
                "is_open": self._is_open,
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            state = released.stream_state(state)
        self._decoder = state["decoder"]
        self._searches = self._begin(Favoured(**state["hotwords"]))
        self._searches.restore(state["arrays"])
        self._dtype = state["dtype"]
        self._is_open = state["is_open"]
        self._turn = threading.Lock()

    def feed(self, chunk: Array) -> None:
        """Takes the next `(T, C)` scores. Its time does not depend on how many came before."""
        batch = batches.read("chunk", chunk, self._decoder.vocabulary, warns=self._dtype is None)
        if not batch.is_single:
            raise ValueError(f"chunk must be shaped (T, C), not a batch of {len(batch.lengths)}")
        with self._turn:
            if not self._is_open:
                raise ValueError("this stream is finished, or was fed a bad frame; make another with decoder.stream()")
            self._dtype = batch.dtype if batch.lengths[0] else self._dtype
            self._is_open = False
            self._searches.advance(batch, finish=False)
            self._is_open = True

    def best(self) -> Hypothesis | None:
        """Returns what `finish` would put first now.

        The stream goes on. None only if `decode` would give an empty list.
        """
        with self._turn:
            self._searches.advance(batches.no_frames(self._dtype or "float32"), finish=True)
            return self._searches.best_so_far()

    def finish(self, nbest: int = 1) -> list[Hypothesis]:
        """Ends the stream, and returns its best readings."""
        return [found.hypothesis for found in self._finish(nbest)]

    def _finish(self, nbest: int) -> list[batches.Found]:
        count = checks.count("nbest", nbest)
        with self._turn:
            self._searches.advance(batches.no_frames(self._dtype or "float32"), finish=True)
            self._is_open = False
            return self._searches.hypotheses(count)[0]
