"""Decodes a transducer: all at once, or as its frames come."""

import copy
import functools
import math
import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ctckit.beam.batches import Found
from ctckit.beam.hotwords import Hotwords
from ctckit.beam.language import Favoured
from ctckit.beam.lexicon import Lexicon
from ctckit.beam.scoring import Limits, Scoring, TextOptions
from ctckit.nn import hugging_face
from ctckit.nn.transducer_inputs import Encoded, as_batch, tokens_on_host
from ctckit.nn.transducer_modules import Modules
from ctckit.nn.transducer_streams import TransducerStream
from ctckit.output_layer.options import read_activation
from ctckit.runtime import checks
from ctckit.runtime.arrays import Integers
from ctckit.runtime.spares import Spares
from ctckit.runtime.untraced import untraced
from ctckit.text.ngram import NgramLM
from ctckit.text.results import TimedReading, Tokens
from ctckit.text.vocabulary import Vocabulary
from ctckit.transducer.options import read_durations
from ctckit.transducer_search.beam import Searches, Sizes
from ctckit.transducer_search.network import Rules

MOST_SYMBOLS = 1000
WIDEST_BEAM = 100_000
_USUAL_BEAM = 4
_THRESHOLD_A_DOUBLING = 2.5
_FEWEST_TOKENS = 8  # that pruning leaves for a text at a frame, if they are within the threshold
_LEXICON_TOKENS = 64
_WORD_COST = 5.0  # what a language model takes for a usual word
_SPARES = Spares()


def _usual_limits(beam_size: int, prune: bool, has_lexicon: bool) -> Limits:
    """Returns how much a beam search keeps, unless the user gives thresholds."""
    if has_lexicon:
        most_tokens = max(beam_size, _LEXICON_TOKENS)
        return Limits(beam_size, most_tokens, token_threshold=math.inf, beam_threshold=25, prune=prune)
    most_tokens = max(beam_size, _FEWEST_TOKENS)
    threshold = _THRESHOLD_A_DOUBLING * math.log2(max(beam_size, _USUAL_BEAM))
    return Limits(beam_size, most_tokens, token_threshold=max(threshold, 12), beam_threshold=threshold, prune=prune)


@untraced
class TransducerDecoder:
    """Decodes an RNN-T or a TDT model, greedily or by beam search. Threads may share one, and it can be pickled.

    The logits at a frame are `joint(activation(encoded[t] + projection(predictor(embedding(labels so far)))))`. The
    modules' weights are read at each call. The modules are not called, so their hooks and dropout do not act.

    Args:
        vocabulary: The tokens' names, as a `Vocabulary`, or as a list with the blank first.
        embedding: An `nn.Embedding` of the labels.
        predictor: An LSTM or a GRU of any depth, torch's or ctckit's. Or an `nn.Conv1d` over the last few labels, which
            a ReLU follows.
        joint: An `nn.Linear` with a row for each class, and then one for each duration.
        projection: An `nn.Linear` from the predictor to the joint's width, if there is one.
        activation: `"tanh"`, `"relu"`, `"gelu"`, `"silu"` or `"leaky_relu"`.
        durations: For TDT, how many frames each of the joint's last rows stands for.
        max_symbols: After so many labels on one frame, the search moves on by one.
        start: The label that primes the predictor from a zero state. By default it is the blank.
        beam_size: How many texts are kept at each frame. With None the search is greedy, unless there is a language
            model, a lexicon, `allowed`, a hotword or an `nbest` above 1; then it is 4.
        lm: An `NgramLM` or its path. This and the other options are `BeamDecoder`'s, with defaults for transducers.
        lm_weight: Multiplies the model's natural logarithm.
        word_bonus: Added for each word. By default it is 5 times `lm_weight`, which is what a usual word costs.
        lexicon: If given, the only words that may be written, besides the hotwords.
        hotwords: Words or phrases to favour, or a mapping of each to its own bonus.
        prune: If false, only `beam_size` limits the search.
        hotword_weight: The bonus for each whole match. By default it is 8 for up to 100 hotwords, and less for more.
        token_threshold: Pruning drops labels this far below the best class. By default 12, or `beam_threshold`'s
            default if that is more. With a lexicon there is none.
        beam_threshold: Pruning drops texts this far below the best. By default 5 for a beam of 4 and 2.5 more for each
            doubling, and 25 with a lexicon.
        lm_unit: `"word"`, `"token"` or `"id"`. By default it is told from the model's symbols.
        spelling_cost: What each character of a word that a word model lacks takes from `lm_score`.
        unknown_bonus: Added to `lm_score` along with each `<unk>`.
        sentence_marks: Whether the text begins at `<s>` and ends with `</s>`.
        allowed: The classes that may be written, by index or by token. The blank always may.

    Example:
        >>> import torch
        >>> _ = torch.manual_seed(0)
        >>> decoder = TransducerDecoder(
        ...     ["<blank>", "a", "b"], embedding=nn.Embedding(3, 8), predictor=nn.LSTM(8, 8), joint=nn.Linear(8, 3)
        ... )
        >>> decoder.tokens(torch.randn(2, 5, 8), lengths=[5, 3]).ids.shape
        torch.Size([2, 50])
    """

    def __init__(
        self,
        vocabulary: Vocabulary | Iterable[str],
        *,
        embedding: nn.Module,
        predictor: nn.Module,
        joint: nn.Module,
        projection: nn.Module | None = None,
        activation: str = "tanh",
        durations: Iterable[int] | None = None,
        max_symbols: int = 10,
        start: int | None = None,
        beam_size: int | None = None,
        lm: NgramLM | str | os.PathLike[str] | None = None,
        lm_weight: float = 0.2,
        word_bonus: float | None = None,
        lexicon: Lexicon = None,
        hotwords: Hotwords = None,
        prune: bool = True,
        hotword_weight: float | None = None,
        token_threshold: float | None = None,
        beam_threshold: float | None = None,
        lm_unit: str | None = None,
        spelling_cost: float | None = None,
        unknown_bonus: float = 0.0,
        sentence_marks: bool = True,
        allowed: Integers | Iterable[int | str] = None,
    ) -> None:
        self._arguments: dict[str, Any] = {
            "vocabulary": vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary(vocabulary),
            "embedding": embedding,
            "predictor": predictor,
            "joint": joint,
            "projection": projection,
            "activation": activation,
            "durations": read_durations(durations) or None,
            "max_symbols": checks.count("max_symbols", max_symbols, most=MOST_SYMBOLS),
            "start": None if start is None else checks.count("start", start, least=0),
            "beam_size": None if beam_size is None else checks.count("beam_size", beam_size, most=WIDEST_BEAM),
            "prune": bool(prune),
            "token_threshold": token_threshold,
            "beam_threshold": beam_threshold,
        }
        joint_durations = self._arguments["durations"] or ()
        self._modules = Modules(embedding, predictor, projection, joint, read_activation(activation), joint_durations)
        blank = self.vocabulary.blank
        self._rules = Rules(blank, blank if start is None else int(start), int(max_symbols))
        network, _ = self._modules.read(self._rules)
        source = "joint, besides its durations," if joint_durations else "joint"
        self.vocabulary._check_classes(source, network.classes)

        options = TextOptions(
            lm=lm,
            lm_weight=lm_weight,
            word_bonus=0 if word_bonus is None else word_bonus,
            lexicon=lexicon,
            hotwords=hotwords,
            hotword_weight=hotword_weight,
            lm_unit=lm_unit,
            spelling_cost=spelling_cost,
            unknown_bonus=unknown_bonus,
            sentence_marks=sentence_marks,
            allowed=allowed,
        ).checked(self.vocabulary)
        if word_bonus is None:
            options = options._replace(word_bonus=_WORD_COST * options.lm_weight)
        self._options = options
        size = self._arguments["beam_size"] or _USUAL_BEAM
        usual = _usual_limits(size, prune=bool(prune), has_lexicon=lexicon is not None)
        self._limits = usual.overruled(token_threshold, beam_threshold, network.classes)
        if self._needs_beam():
            _ = self._scoring  # a greedy search needs none of its tables

    @classmethod
    def from_model(cls, model: nn.Module, vocabulary: Any, **options: Any) -> "TransducerDecoder":
        """Makes a decoder for one of transformers' transducers, such as `ParakeetForTDT` and `ParakeetForRNNT`.

        Its `encoded` is the `pooler_output` of the model's `get_audio_features`.

        Args:
            model: The model, whose modules and settings are taken.
            vocabulary: Its processor or tokenizer, a list of its tokens, or a `Vocabulary`.
            options: Those of `TransducerDecoder`, which overrule the model's.
        """
        arguments = hugging_face.decoder_arguments(model) | options
        config: Any = model.config
        tokenizer = getattr(vocabulary, "tokenizer", vocabulary)
        if hasattr(tokenizer, "get_vocab"):
            vocabulary = hugging_face.vocabulary_of(tokenizer, config, config.vocab_size)
        elif not isinstance(vocabulary, Vocabulary):
            vocabulary = Vocabulary(vocabulary, blank=config.blank_token_id)
        if vocabulary.blank != config.blank_token_id:
            raise ValueError(
                f"the vocabulary's blank is {vocabulary.blank}, but the model's is {config.blank_token_id}"
            )
        return cls(vocabulary, **arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": 1, "arguments": self._arguments | self._options._asdict()}

    def __copy__(self) -> "TransducerDecoder":
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        TransducerDecoder.__init__(self, **state["arguments"])

    @property
    def vocabulary(self) -> Vocabulary:
        return self._arguments["vocabulary"]

    @property
    def lm(self) -> NgramLM | None:
        return self._options.lm  # type: ignore[return-value]

    @property
    def beam_size(self) -> int | None:
        """It is None for a decoder that is greedy unless a call asks for more."""
        return self._limits.beam_size if self._needs_beam() else None

    @property
    def lm_weight(self) -> float:
        return self._options.lm_weight

    @property
    def word_bonus(self) -> float:
        return self._options.word_bonus

    def tokens(self, encoded: Encoded, lengths: Integers = None) -> Tokens:
        """Returns the greedy labels with their frames and probabilities, on the device and with no wait for it.

        A row has room for `T * max_symbols` labels. A token ends after its duration, or one frame if that is more.
        A sequence whose logits hold NaN or +inf gets the length -1.

        Args:
            encoded: The encoder's output, already projected: `(B, T, J)`, `(T, J)`, or a list of `(T, J)` tensors.
            lengths: Frames in use; None means all. Later frames are never read.
        """
        batch, lengths, is_single = as_batch("encoded", encoded, lengths)
        found = self._modules.search(self._rules, batch, lengths)
        fields = [found.ids, found.counts, found.starts, found.ends, found.confidences]
        if is_single:
            fields = [field[0] for field in fields]
        return Tokens(*[field.to(batch.device) for field in fields])

    def decode(
        self,
        encoded: Encoded,
        lengths: Integers = None,
        *,
        nbest: int = 1,
        hotwords: Hotwords | Iterable[Hotwords] = None,
    ) -> list:
        """Returns up to `nbest` `Hypothesis` for each sequence, best first; for one sequence, its list.

        In a greedy search the scores are the log-probability of the path that was taken. A beam search sums over a
        text's paths. Its list is empty only if `-inf` logits leave no path.

        Args:
            encoded: As for `tokens`.
            lengths: As for `tokens`.
            nbest: How many texts to give.
            hotwords: In place of the decoder's own, for this call: one list or mapping, or one for each sequence.
        """
        nbest = checks.count("nbest", nbest)
        if isinstance(encoded, list | tuple) and not encoded:
            return []
        batch, lengths, is_single = as_batch("encoded", encoded, lengths)
        favoured = None if hotwords is None else self._scoring.favour(hotwords, len(batch))
        if self._needs_beam(nbest, None if favoured is None else favoured.lists):
            beams = self._search_beams(self._scoring, batch, lengths, nbest, favoured)
            results = [[found.hypothesis for found in beam] for beam in beams]
        else:
            results = [[self.vocabulary._hypothesis(reading)] for reading in self._search_greedily(batch, lengths)]
        return results[0] if is_single else results

    def stream(self, hotwords: Hotwords = None) -> TransducerStream:
        """Returns a search of one sequence that takes its frames as they come. `hotwords` replace the decoder's own."""
        return TransducerStream(self, hotwords)

    def tune(self, encoded: Iterable[Tensor], references: Iterable[str]) -> "TransducerDecoder":
        """Returns a copy with the `lm_weight` and `word_bonus` that make the fewest errors on these `(T, J)` frames.

        It decodes them about 90 times, and counts errors as `BeamDecoder.tune` does.
        """
        if self.lm is None:
            raise ValueError("there is nothing to tune without a language model")
        sequences = list(encoded)
        texts = [references] if isinstance(references, str) else list(references)
        if not texts or len(texts) != len(sequences):
            raise ValueError(f"encoded must be a list of (T, J) tensors, one for each of the {len(texts)} references")
        batch, lengths, _ = as_batch("encoded", sequences, lengths=None)
        tuned = copy.copy(self)
        tuned._scoring = self._scoring.tuned(
            texts, lambda scoring: self._search_beams(scoring, batch, lengths, nbest=1)
        )
        lm_weight = tuned._scoring.settings["lm_weight"]
        word_bonus = tuned._scoring.word_bonus
        tuned._options = self._options._replace(lm_weight=lm_weight, word_bonus=word_bonus)
        return tuned

    def _needs_beam(self, nbest: int = 1, hotwords: object = None) -> bool:
        """Says whether a call needs a beam search. `hotwords` are the call's, or None for the decoder's own."""
        options = self._options
        restrictions = self._arguments["beam_size"], options.lm, options.lexicon, options.allowed
        has_hotwords = bool(options.hotwords if hotwords is None else hotwords)
        return nbest > 1 or has_hotwords or any(each is not None for each in restrictions)

    @functools.cached_property
    def _scoring(self) -> Scoring:
        return Scoring(self.vocabulary, self._options, self._limits)

    def _search_greedily(self, batch: Tensor, lengths: Integers) -> list[TimedReading]:
        found = self._modules.search(self._rules, batch, lengths)
        pairs = zip(tokens_on_host("encoded", found), found.scores.tolist(), strict=True)
        return [TimedReading(tokens, score, score) for tokens, score in pairs]

    def _search_beams(
        self,
        scoring: Scoring,
        batch: Tensor,
        lengths: Integers,
        nbest: int,
        favoured: Favoured | None = None,
    ) -> list[list[Found]]:
        """Returns each sequence's best texts. A large batch is searched in parts, to bound the memory."""
        sequences, frames, _ = batch.shape
        lengths = checks.sequence_lengths("lengths", lengths, sequences, frames)
        favoured = scoring.favoured if favoured is None else favoured
        network, _ = self._modules.read(self._rules)
        at_once = Sizes.of(scoring, network, favoured).sequences_at_once(network)
        results = []
        for first in range(0, sequences, at_once):
            part = batch[first : first + at_once]
            part_lengths = None if lengths is None else lengths[first : first + at_once]
            searches = Searches(scoring, network, favoured, len(part), first, _SPARES)
            self._modules.search_beams(self._rules, searches, "encoded", part, part_lengths)
            results += searches.hypotheses(nbest)
            searches.give_back()
        return results

    def _readings(self, batch: Tensor, lengths: Integers, nbest: int) -> list[list[TimedReading]]:
        """Returns what `decode` does, with each token's times."""
        if not self._needs_beam(nbest):
            return [[reading] for reading in self._search_greedily(batch, lengths)]
        beams = self._search_beams(self._scoring, batch, lengths, nbest)
        return [[self._scoring.timed_reading(found) for found in beam] for beam in beams]
