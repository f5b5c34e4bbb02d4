"""The beam search that the reading commands' options ask for."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ctckit.text.unicode import text_lines

if TYPE_CHECKING:
    from ctckit.beam.lexicon import Lexicon
    from ctckit.recognizer import Recognizer
    from ctckit.recognizer.readings import Decoder

MOST_HOTWORDS = 1_000_000
_BEFORE_WEIGHT = re.compile(r"\s*(?:\t|\s:(?=\s*[-+.\d]))\s*")
_FINAL_NUMBER = re.compile(r'\D(?P<mark>[,;: ])\s*"?[-+]?[\d.,]+"?$')


class Search(NamedTuple):
    """The options of a search. Those that the user did not give are None."""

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
        from ctckit.beam import model_folder
        from ctckit.recognizer.models.pretrained import Pretrained

        is_asked = self.lm or self.beam_size or self.hotwords or self.hotwords_file or self.lexicon or self.nbest > 1
        if self.greedy:
            if is_asked:
                raise ValueError("--greedy leaves no search for --lm, --beam, --lexicon, --nbest or hotwords to act on")
            return None
        options: dict[str, Any] = {}
        if self.lm is None and isinstance(recognizer._model, Pretrained):
            options = model_folder.options(model_folder.folder_of(model))
        if not (self.lm or options) and (self.lm_weight, self.word_bonus) != (None, None):
            warnings.warn("--lm-weight and --word-bonus do nothing without a language model", stacklevel=1)
        if not (is_asked or options):
            return None
        options["hotwords"] = self._weighted_hotwords(is_ctc=recognizer._transducer is None)
        options["lexicon"] = _read_lexicon(self.lexicon) if self.lexicon else None
        for name in ("lm", "beam_size", "lm_weight", "word_bonus"):
            if getattr(self, name) is not None:
                options[name] = getattr(self, name)
        return recognizer.decoder(**options)

    def _weighted_hotwords(self, is_ctc: bool) -> dict[str, Any]:
        """Returns each hotword with its own weight from the file, or else with the common one."""
        from ctckit.beam.hotwords import HOTWORD_WEIGHT, weighted

        weight = self.hotword_weight
        if weight is None and is_ctc:
            weight = HOTWORD_WEIGHT
        listed: dict[str, float | None] = dict.fromkeys(self.hotwords or [])
        if self.hotwords_file:
            listed |= _read_hotwords(self.hotwords_file)
        own_weights = {phrase: own_weight for phrase, own_weight in listed.items() if own_weight is not None}
        return weighted(list(listed), weight) | weighted(own_weights, weight)


def _read_lexicon(path: Path) -> "Lexicon":
    """Reads a word a line, perhaps each with its tokens."""
    from ctckit.beam.lexicon import read_file

    entries = read_file(path)
    if not entries:
        raise ValueError(f"{path} has no words")
    if isinstance(entries, list):
        return entries
    spellings = []
    for alternatives in entries.values():
        spellings += [spelling for spelling in alternatives if isinstance(spelling, list)]
    if all(re.fullmatch(r"[\d.]+", " ".join(spelling)) for spelling in spellings):
        raise ValueError(f"{path} seems to have a count after its words, where only a spelling may follow")
    # flashlight marks a word's end with a bar, whatever the model's separator is.
    if all(len(spelling) > 1 and spelling[-1] == "|" for spelling in spellings):
        for spelling in spellings:
            spelling.pop()
    return entries


def _read_hotwords(path: Path) -> dict[str, float | None]:
    """Reads a phrase a line. A weight of its own may follow a tab, or a space and a colon."""
    weights: dict[str, float | None] = {}
    for number, line in enumerate(text_lines(path), 1):
        if number > MOST_HOTWORDS:
            raise ValueError(f"{path} is over the limit of {MOST_HOTWORDS:,} hotwords")
        fields = _BEFORE_WEIGHT.split(line.strip(), maxsplit=1)
        if len(fields) == 1:
            weights[fields[0]] = None
            continue
        phrase, weight = fields
        try:
            weights[phrase] = float(weight.removeprefix(":"))
        except ValueError:
            raise ValueError(f"{path}: line {number} has {weight[:40]!r} where a weight belongs") from None
    _check_for_stray_weights(path, [phrase for phrase in weights if phrase])
    return weights


def _check_for_stray_weights(path: Path, phrases: list[str]) -> None:
    """Refuses or warns if every phrase ends in a number, which is then likely a weight after the wrong mark."""
    marks = set()
    for phrase in phrases:
        match = _FINAL_NUMBER.search(phrase)
        if match is None:
            return
        marks.add(match["mark"])
    if not marks:
        return
    if marks <= {",", ";"}:
        raise ValueError(f"{path} seems to have a comma or semicolon before each weight; put a tab there")
    warnings.warn(f"every hotword in {path} ends in a number; if that is a weight, put a tab before it", stacklevel=1)
