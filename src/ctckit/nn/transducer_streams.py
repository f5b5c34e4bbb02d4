"""A transducer's searches of one sequence that take its frames as they come."""

import threading
from typing import Any, Protocol

from torch import Tensor

from ctckit.beam.hotwords import Hotwords, weighted
from ctckit.beam.scoring import Scoring, TextOptions
from ctckit.nn.transducer_inputs import as_batch, tokens_on_host
from ctckit.nn.transducer_modules import Modules
from ctckit.runtime import checks
from ctckit.runtime.spares import Spares
from ctckit.runtime.untraced import untraced
from ctckit.text.results import Hypothesis, TimedReading, TokenTimes
from ctckit.text.vocabulary import Vocabulary
from ctckit.transducer_search.beam import Searches
from ctckit.transducer_search.network import Rules, State


class Decoder(Protocol):
    """What a stream needs of its `TransducerDecoder`."""

    _modules: Modules
    _rules: Rules
    _options: TextOptions

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def _scoring(self) -> Scoring: ...

    def _needs_beam(self, nbest: int = 1, hotwords: object = None) -> bool: ...


class _Greedy:
    """A stream's greedy search, with its state and the tokens so far."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._state: State | None = None
        self._parts: list[TokenTimes] = []
        self._frames = 0
        self._score = 0.0

    def saved(self) -> dict[str, Any]:
        state = None if self._state is None else self._state._asdict()
        parts = [tuple(part) for part in self._parts]
        return {"state": state, "parts": parts, "frames": self._frames, "score": self._score}

    def restore(self, saved: dict[str, Any]) -> None:
        self._state = None if saved["state"] is None else State(**saved["state"])
        self._parts = [TokenTimes(*part) for part in saved["parts"]]
        self._frames = saved["frames"]
        self._score = saved["score"]

    def feed(self, batch: Tensor) -> None:
        found = self._decoder._modules.search(self._decoder._rules, batch, lengths=None, state=self._state)
        (tokens,) = tokens_on_host("chunk", found)
        if len(tokens.ids):
            self._parts.append(tokens.later_by(self._frames))
        self._state = found.state
        self._score = found.scores.item()
        self._frames += batch.shape[1]

    def best(self) -> Hypothesis:
        self._parts = [TokenTimes.joined(self._parts)]
        return self._decoder.vocabulary._hypothesis(TimedReading(self._parts[0], self._score, self._score))

    def hypotheses(self, count: int) -> list[Hypothesis]:
        if count > 1:
            raise ValueError(f"nbest is {count}, but this stream was greedy; give its decoder a beam_size")
        return [self.best()]


class _Beam:
    """A stream's beam search."""

    def __init__(self, decoder: Decoder, hotwords: dict[str, float] | None) -> None:
        self._decoder = decoder
        self._hotwords = hotwords
        network, weights = decoder._modules.read(decoder._rules)
        favoured = decoder._scoring.favour(hotwords, sequences=1)
        self._searches = Searches(decoder._scoring, network, favoured, sequences=1, first=0, spares=Spares())
        self.feed(weights.joint.new_empty(1, 0, network.joint_size))  # so that it can already end

    def saved(self) -> dict[str, Any]:
        return {"hotwords": self._hotwords, "searches": self._searches.saved(), "states": self._searches.states.clone()}

    def restore(self, saved: dict[str, Any]) -> None:
        self._searches.restore(saved["searches"])
        self._searches.states = saved["states"].clone()

    def feed(self, batch: Tensor) -> None:
        """Takes the search through the next frames. If that fails, the search is put back as it was."""
        searches = self._searches
        checkpoint = searches.checkpoint()
        states = searches.states
        searches.states = None if states is None else states.clone()
        try:
            self._decoder._modules.search_beams(self._decoder._rules, searches, "chunk", batch, lengths=None)
        except BaseException:
            searches.restore(checkpoint)
            searches.states = states
            raise

    def best(self) -> Hypothesis | None:
        return self._searches.best_so_far()

    def hypotheses(self, count: int) -> list[Hypothesis]:
        (beam,) = self._searches.hypotheses(count)
        return [found.hypothesis for found in beam]


@untraced
class TransducerStream:
    """However the frames are split into chunks, the result is that of one `decode`. Threads may share one."""

    def __init__(self, decoder: Decoder, hotwords: Hotwords = None) -> None:
        phrases = None if hotwords is None else weighted(hotwords, decoder._options.hotword_weight)
        self._decoder = decoder
        self._search = _Beam(decoder, phrases) if decoder._needs_beam(hotwords=phrases) else _Greedy(decoder)
        self._is_open = True
        self._turn = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        with self._turn:
            return {"version": 1, "decoder": self._decoder, "is_open": self._is_open, **self._search.saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TransducerStream.__init__(self, state["decoder"], state.get("hotwords"))
        self._search.restore(state)
        self._is_open = state["is_open"]

    def feed(self, chunk: Tensor) -> None:
        """Takes the next `(T, J)` frames. A chunk that raises an error leaves the stream as it was."""
        batch, _, is_single = as_batch("chunk", chunk, lengths=None)
        if not is_single:
            raise ValueError(f"chunk must be shaped (T, J), not a batch of {len(batch)}")
        with self._turn:
            if not self._is_open:
                raise ValueError("this stream is finished; make another with decoder.stream()")
            self._search.feed(batch)

    def best(self) -> Hypothesis | None:
        """Returns what `finish` would put first now, and the stream goes on. It is None only if that list is empty."""
        with self._turn:
            return self._search.best()

    def finish(self, nbest: int = 1) -> list[Hypothesis]:
        """Ends the stream, and returns its best readings. A greedy stream has only one."""
        with self._turn:
            hypotheses = self._search.hypotheses(checks.count("nbest", nbest))
            self._is_open = False
        return hypotheses
