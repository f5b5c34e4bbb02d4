"""The beam search that the reading commands' options ask for."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ctckit.text.unicode import text_lines

if TYPE_CHECKING:
    from ctckit.beam.lexicon import Lexicon
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.recognizer import Decoder

MOST_HOTWORDS = 1_000_000


class Search(NamedTuple):
    """None is what was not said."""

    lm: Path | None
    beam_size: int | None
    hotwords: list[str] | None
    hotwords_file: Path | None
    hotword_weight: float | None
    lexicon: Path | None
    lm_weight: float | None = None
    word_bonus: float | None = None
    nbest: int = 1
    greedy: bool = False

    def decoder(self, recognizer: "Recognizer", model: Path) -> "Decoder | None":
        """Returns a decoder with the language model that `model` carries, unless another is named.

        None means greedy decoding.
        """
        from ctckit.beam import hub
        from ctckit.beam.hotwords import HOTWORD_WEIGHT, weighted
        from ctckit.recognizer.models.pretrained import Pretrained

        is_asked = self.lm or self.beam_size or self.hotwords or self.hotwords_file or self.lexicon or self.nbest > 1
        if self.greedy:
            if is_asked:
                raise ValueError("--greedy leaves no search for --lm, --beam, --lexicon, --nbest or hotwords to act on")
            return None
        options: dict[str, Any] = {}
        if self.lm is None and isinstance(recognizer._model, Pretrained):
            options = hub.options(hub.folder_of(model))
        if not (self.lm or options) and (self.lm_weight, self.word_bonus) != (None, None):
            warnings.warn("--lm-weight and --word-bonus do nothing without a language model", stacklevel=1)
        if not (is_asked or options):
            return None
        is_ctc = recognizer._transducer is None
        weight = HOTWORD_WEIGHT if self.hotword_weight is None and is_ctc else self.hotword_weight
        listed = dict.fromkeys(self.hotwords or []) | _read_hotwords(self.hotwords_file)
        own_weights = {phrase: own for phrase, own in listed.items() if own is not None}
        options["hotwords"] = weighted(list(listed), weight) | weighted(own_weights, weight)
        options["lexicon"] = _read_lexicon(self.lexicon) if self.lexicon else None
        given = {name: getattr(self, name) for name in ("lm", "beam_size", "lm_weight", "word_bonus")}
        return recognizer.decoder(**options | {name: each for name, each in given.items() if each is not None})


def _read_lexicon(path: Path) -> "Lexicon":
    from ctckit.beam.lexicon import read_file

    entries = read_file(path)
    if not entries:
        raise ValueError(f"{path} has no words")
    if isinstance(entries, list):
        return entries
    spellings = [each for own in entries.values() for each in own if isinstance(each, list)]
    if all(re.fullmatch(r"[\d.]+", " ".join(each)) for each in spellings):
        raise ValueError(f"{path} seems to have a count after its words, where only a spelling may follow")
    if all(each[1:][-1:] == ["|"] for each in spellings):  # flashlight's mark of a word's end, whatever the model's is
        for each in spellings:
            each.pop()
    return entries


def _read_hotwords(path: Path | None) -> dict[str, float | None]:
    """Reads a phrase a line. A weight of its own may follow a tab, or a space and a colon."""
    found: dict[str, float | None] = {}
    for number, line in enumerate(text_lines(path) if path else (), 1):
        phrase, *own = re.split(r"\s*(?:\t|\s:(?=\s*[-+.\d]))\s*", line.strip(), maxsplit=1)
        if number > MOST_HOTWORDS:
            raise ValueError(f"{path} is over the limit of {MOST_HOTWORDS:,} hotwords")
        try:
            found[phrase] = float(own[0].removeprefix(":")) if own else None
        except ValueError:
            raise ValueError(f"{path}: line {number} has {own[0][:40]!r} where a weight belongs") from None
    numbered = [re.search(r'\D([,;: ])\s*"?[-+]?[\d.,]+"?$', phrase) for phrase in filter(None, found)]
    marks = {each[1] if each else "none" for each in numbered}
    if marks and marks <= {",", ";"}:
        raise ValueError(f"{path} seems to have a comma or semicolon before each weight; put a tab there")
    if marks and "none" not in marks:
        warnings.warn(
            f"every hotword in {path} ends in a number; if that is a weight, put a tab before it", stacklevel=1
        )
    return found
