"""Whatever a release offered is still there, and whatever it pickled still opens. Each folder here is a release."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from ctckit import BeamDecoder, NgramLM
from ctckit.beam.hotwords import HOTWORD_WEIGHT
from tests.helpers import needs_torchscript
from tests.release import record

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.json"))

# Defaults that have changed, each to one that means the same or mends a wrong result.
NEW_DEFAULTS = {
    ("Vocabulary", "load", "blank"): "None",  # class 0, unless another is named as the blank
    ("NgramLM", "load", "verify"): "True",  # a sample of a large model let damage through
    ("BeamDecoder", "()", "hotword_weight"): repr(HOTWORD_WEIGHT),
    ("evaluate", "--lm-weight"): "None",  # 0.5, unless the model carries its own
    ("recognize", "--lm-weight"): "None",
    ("train", "--batch-size"): "None",  # as before for earlier models, speech and resumed runs, like the next
    ("train", "--dropout"): "None",
}


def each_recorded(part):
    cases = [(path, *item) for path in RELEASES for item in json.loads((path / f"{part}.json").read_text()).items()]
    assert cases
    return pytest.mark.parametrize("release, name, then", cases, ids=[f"{case[0].name}-{case[1]}" for case in cases])


def takes_the_same_calls(now, then):
    """Parameters may only be added, with a default, and positional ones only at the end."""
    positional = [[each for each in every if each[1].startswith("POSITIONAL")] for every in (now, then)]
    added = [each for each in now if each not in then]
    return (
        positional[0][: len(positional[1])] == positional[1]
        and all(each in now for each in then)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@each_recorded("names")
def test_names_and_arguments(release, name, then):
    now = record.members(record.find(name))
    assert set(now) >= set(then)
    for member, parameters in then.items():
        wanted = [[own, kind, NEW_DEFAULTS.get((name, member, own), value)] for own, kind, value in parameters or []]
        assert parameters is None or takes_the_same_calls(now[member], wanted), member


@pytest.mark.parametrize(
    "changed, is_kept",
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(changed, is_kept):
    assert takes_the_same_calls(*map(record.parameters, (changed, lambda a, b=1, *, c=2: 0))) == is_kept


@each_recorded("commands")
def test_commands_and_flags(release, name, then):
    now = record.commands()[name]
    for flag, use in then.items():
        assert set(now[flag]["choices"]) >= set(use["choices"]), flag
        default = NEW_DEFAULTS.get((name, flag), use["default"])
        assert now[flag] | {"choices": None} == use | {"choices": None, "default": default}, flag
    assert not any(use["use"][0] for flag, use in now.items() if flag not in then), "a new argument is required"


@each_recorded("schemas")
def test_operator_schemas(release, name, then):
    assert torch._C.parse_schema(record.schemas()[name]).is_backward_compatible_with(torch._C.parse_schema(then))


@pytest.mark.parametrize("is_pickled_again", [False, True])
@each_recorded("behaviour")
def test_pickles(release, name, then, is_pickled_again):
    if name == "traced program":
        needs_torchscript()
    thing = pickle.loads(zipfile.Path(release / "pickles.zip", name).read_bytes())
    if is_pickled_again:
        thing = pickle.loads(pickle.dumps(thing))
    now = record.behaviour(thing)
    if name in ("used decoder", "stream"):
        # That release let a hotword's advance prune paths. A score may now be higher, up to that of all its paths.
        whole = BeamDecoder("_|abc", **record.search_options(), prune=False, beam_size=5000)
        exact = {
            each.text: each.score
            for each in whole.decode(np.tile(record.SCORES, (1 + (name == "stream"), 1)), nbest=50)[::-1]
        }
        assert now[::2] == then[::2] and then[1] - 1e-5 <= now[1] <= exact[now[0]] + 1e-5
    else:
        assert now == [each if isinstance(each, str) else pytest.approx(each, abs=1e-5) for each in then]


def test_a_saved_language_model_that_was_pickled_as_its_path():
    path = (Path(__file__).parents[1] / "ngram" / "version-1.ctclm").resolve()
    opened = NgramLM.load(path)
    call = f"cctckit.text.ngram\n_reopen\n(cpathlib\nPath\n(V{path.as_posix()}\ntRI{opened._source.checksum}\ntR."
    assert pickle.loads(call.encode()).words == opened.words
