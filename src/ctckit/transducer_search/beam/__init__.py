"""A transducer's beam search. The host searches, and the device answers what it asks of the network, round by round."""

import math
from typing import Any, NamedTuple

import numpy as np

from ctckit.beam.batches import Found
from ctckit.beam.language import Favoured
from ctckit.beam.readings import Ends, Past, Reader, grown
from ctckit.beam.records import ENTRY, FINAL
from ctckit.beam.scoring import Scoring, assign_hotwords, begin_texts, settings_record
from ctckit.runtime import threads
from ctckit.runtime.arrays import FLOAT_BYTES, Array, View, addresses_of, real_dtype, word_of
from ctckit.runtime.cpu.hashing import SEED
from ctckit.runtime.cpu.kernel import workers_for
from ctckit.runtime.cuda.gpu import Gpu
from ctckit.runtime.devices import Device
from ctckit.runtime.plan import plan_for
from ctckit.runtime.sizes import Job, ceil_div, larger
from ctckit.runtime.spares import Spares
from ctckit.runtime.steps import Steps
from ctckit.text.results import Hypothesis
from ctckit.transducer_search.beam import cpu, cuda, records
from ctckit.transducer_search.beam.advance import advance_beams
from ctckit.transducer_search.beam.records import HYPOTHESIS, ROW, SEARCH
from ctckit.transducer_search.beam.requests import join_requests
from ctckit.transducer_search.network import Network, Rules, Weights
from ctckit.transducer_search.plan import network_job

# A language model charges for words and not for the blank, so it would choose the blank wherever that is possible.
_BLANK_THRESHOLD = 2.0
_DURATION_SHARE = 0.2  # of the beam's threshold. Other durations mostly lead to the same text, at twice the work.
# What a round asks for early: so many rows at most for a narrow beam, for texts within that margin of the best. RNN-T
# meets a blank on every frame, so its texts also look ahead. On an H200 that halves its time.
_FEWEST_ROWS = 16
_GUESS_MARGIN = 5.0
_FRAMES_AHEAD = 3
_RNNT_MOVES = [(0, 1)]  # a label stays on its frame, and the blank moves on by one
LAST_FRAME = 2**31 - 64  # frames are counted in 32 bits, and a duration may pass the end
_UNSETTLED = 1024  # history entries between two collections
_NANOSECONDS_A_ROUND = 4000  # of one sequence's search
_MOST_ROUNDS = 512  # of a run, after which Python looks at Ctrl-C
_WORK_A_RUN = 1 << 36  # multiplications on the CPU; about a second
_BATCH_BYTES = 512 << 20  # of searches at once


class Call(NamedTuple):
    """The network as it is now, and the frames to take it through."""

    device: Device
    network: Network
    weights: Weights
    rules: Rules
    frames: View
    name: str  # of the frames, for errors


class Sizes(NamedTuple):
    """What one sequence's search has room for."""

    hopes: int
    in_hand: int
    pool_limit: int
    pool_size: int
    slot_count: int
    state_stride: int
    most_rows: int
    answer_count: int
    answer_stride: int

    @classmethod
    def of(cls, scoring: Scoring, network: Network, favoured: Favoured) -> "Sizes":
        beam_size = int(scoring.settings["beam_size"])
        most_tokens = int(scoring.settings["most_tokens"])
        hopes = ceil_div(beam_size, 2) if favoured.lists else 0
        in_hand = beam_size + hopes
        if scoring.settings["closed"]:
            in_hand += 1  # for the best text that satisfies the lexicon
        trimmed = in_hand * (max(network.durations, default=1) + 1)
        most_rows = max(in_hand, _FEWEST_ROWS)
        return cls(
            hopes=hopes,
            in_hand=in_hand,
            pool_limit=2 * trimmed,
            pool_size=4 * trimmed,
            slot_count=2 * trimmed + in_hand,
            state_stride=2 * network.layers * network.units + network.joint_size,
            most_rows=most_rows,
            answer_count=2 * most_rows,
            answer_stride=records.FIRST_DURATION + max(len(network.durations), 1) + 2 * most_tokens,
        )

    def sequences_at_once(self, network: Network) -> int:
        """Returns how many sequences' searches fit into the memory that a batch may take."""
        values = self.slot_count * self.state_stride + self.most_rows * (network.outputs + 8 * network.units)
        on_host = 2 * self.pool_size * HYPOTHESIS.itemsize + 8 * self.answer_count * self.answer_stride
        on_device = values * FLOAT_BYTES[real_dtype(network.dtype)]
        return max(_BATCH_BYTES // (on_device + on_host), 1)


def _build(steps: Steps, job: Job, gpu: Gpu | None, network: Network) -> None:
    """Builds the plan of a run: rounds of searching and answering, until a round asks for nothing."""
    steps.use_threads(job["threads"], job["team"], job["openmp"])
    job = steps.placed(job, "layers", "allowed")
    answering = cpu.Answering(steps, job, network) if gpu is None else cuda.Answering(steps, job, network, gpu)
    workers = workers_for(steps, job["sequences"], job["sequences"] * _NANOSECONDS_A_ROUND)
    step_count_at = job["totals"]
    row_count_at = job["totals"] + 8
    with steps.repeat(job["rounds"]) as turn:
        is_first_or_has_asked = larger(steps.load(row_count_at), 1 - turn)
        with steps.when(is_first_or_has_asked):
            advance_beams.launch(steps, "float32", job["sequences"], workers, job)
            join_requests.launch(steps, "float32", tasks=1, workers=1, job=job)
            step_count = steps.load(step_count_at)
            row_count = steps.load(row_count_at)
            with steps.when(row_count):
                answering.answer(step_count, row_count)


class Searches:
    """The searches of a batch or a stream. `first` is the number of the first sequence in its call."""

    def __init__(
        self, scoring: Scoring, network: Network, favoured: Favoured, sequences: int, first: int, spares: Spares
    ) -> None:
        self._scoring = scoring
        self._network = network
        self._favoured = favoured
        self._first = first
        sizes = Sizes.of(scoring, network, favoured)
        self._sizes = sizes
        self._spares = spares
        self._pasts = list[Past]()
        self._searches = np.zeros(sequences, SEARCH)
        self._searches["waiting"] = 1
        self._searches["frame"] = -1
        self._pools = spares.empty("pools", (sequences, sizes.pool_size), HYPOTHESIS)

        # Each pool begins with one hypothesis, the empty text.
        self._pools.view(np.uint8)[:, : HYPOTHESIS.itemsize] = 0
        empty = self._pools[:, 0]
        empty["digest"] = SEED
        empty["label"] = -1
        empty["entry"] = -1
        empty["slot"] = -1
        begin_texts(empty["text"], scoring.first_lm_state)
        if favoured.lists:
            assign_hotwords(empty["text"], favoured, first)

        self._histories = spares.empty("histories", (sequences, 2 * (_UNSETTLED + sizes.pool_size)), ENTRY)
        self._finals = spares.empty("finals", (sequences, sizes.pool_size), FINAL)
        self._slot_digests = np.empty((sequences, sizes.slot_count), np.int64)
        self._slot_labels = np.empty((sequences, sizes.slot_count, network.context), np.int32)
        self.states: Array = None  # the slots' contents, on the device

    def advance(self, call: Call, lengths: np.ndarray | None) -> None:
        """Takes the next frames, and works out how each text would end after them."""
        device = call.device
        network = call.network
        if network != self._network:
            raise ValueError("the predictor has changed its size or its dtype since the stream began")
        searches = self._searches
        sizes = self._sizes
        scoring = self._scoring
        ends = searches["end"] + (call.frames.shape[0] if lengths is None else lengths)
        if ends.max() > LAST_FRAME:
            raise ValueError(f"a search is over the limit of {LAST_FRAME:,} frames")
        searches["first"] = searches["end"]
        searches["end"] = ends
        searches["answers"] = 0
        if self.states is None:
            self.states = device.empty((len(searches), sizes.slot_count, sizes.state_stride), real_dtype(network.dtype))

        arrays = self._work_arrays(device) | {"settings": settings_record(scoring.settings)}
        integers = {"allowed": scoring.allowed}
        job, uploads = network_job(device, call.weights, call.frames, integers)
        job |= scoring.language.job() | self._favoured.job() | addresses_of(arrays)
        job |= self._numbers(device, call.rules, arrays) | {"states": device.address(self.states)}

        plan = plan_for(device, _build, network)
        searches["status"] = records.SEARCHING
        while (searches["status"] != records.DONE).any():
            job["histories"] = self._histories.ctypes.data
            job["history_size"] = self._histories.shape[1]
            plan.run(job, uploads)
            failed = np.flatnonzero(searches["status"] == records.FAILED)
            if len(failed):
                sequence = failed[0]
                cause = f"its logits at frame {searches['frame'][sequence]} hold NaN or +inf"
                raise ValueError(f"sequence {self._first + sequence} of {call.name} cannot be decoded: {cause}")
            lacks_room = searches["status"] == records.NEEDS_HISTORY
            if lacks_room.any():
                self._histories = grown(self._histories)
                searches["status"][lacks_room] = records.SEARCHING

    def hypotheses(self, count: int) -> list[list[Found]]:
        """Returns each sequence's best `count` texts, as they would end now."""
        return self._reader().hypotheses(self._ends(), count)

    def best_so_far(self) -> Hypothesis | None:
        """Returns a stream's best text, as it would end now."""
        return self._reader().best_so_far(self._ends(), self._searches["settled"][0], self._pasts)

    def give_back(self) -> None:
        """Hands the work arrays in, once the hypotheses have been read."""
        self._spares.keep("pools", self._pools)
        self._spares.keep("histories", self._histories)
        self._spares.keep("finals", self._finals)
        del self._pools, self._histories, self._finals

    def saved(self, since: int = 0) -> dict[str, Any]:
        """Returns a copy of a stream's search, without the `states` and the first `since` entries of its history."""
        (search,) = self._searches
        finals = self._finals[0, : search["finals"]]
        end = max(search["entries"], finals["entry"].max(initial=-1) + 1)
        return {
            "searches": self._searches.copy(),
            "slot_digests": self._slot_digests.copy(),
            "slot_labels": self._slot_labels.copy(),
            "pool": self._pools[0, : search["waiting"]].copy(),
            "finals": finals.copy(),
            "since": since,
            "history": self._histories[0, since:end].copy(),
        }

    def checkpoint(self) -> dict[str, Any]:
        """Saves what the next frames can change. Its size does not depend on how many came before."""
        return self.saved(self._searches["settled"][0])

    def restore(self, saved: dict[str, Any]) -> None:
        """Puts a stream's search back as `saved` or `checkpoint` found it."""
        self._searches[:] = saved["searches"]
        self._slot_digests[:] = saved["slot_digests"]
        self._slot_labels[:] = saved["slot_labels"]
        self._pools[0, : len(saved["pool"])] = saved["pool"]
        self._finals[0, : len(saved["finals"])] = saved["finals"]
        end = saved["since"] + len(saved["history"])
        while self._histories.shape[1] < end:
            self._histories = grown(self._histories)
        self._histories[0, saved["since"] : end] = saved["history"]

    def _work_arrays(self, device: Device) -> dict[str, np.ndarray]:
        """Returns the arrays of `Beams` by name. Those that last only for one call are made anew."""
        sizes = self._sizes
        sequences = len(self._searches)
        network = self._network
        rows = sequences * sizes.most_rows
        answers = sequences * sizes.answer_count
        step_bytes = 4 * (records.FIRST_LABEL + network.context)
        scratch = min(threads.available(), sequences), _UNSETTLED + 2 * sizes.pool_size
        moves = [(duration, duration) for duration in network.durations] if network.durations else _RNNT_MOVES
        return {
            "searches": self._searches,
            "pools": self._pools,
            "finals": self._finals,
            "slot_digests": self._slot_digests,
            "slot_labels": self._slot_labels,
            "moves": np.array(moves, np.int64),
            "in_hand": np.empty((sequences, sizes.pool_size + 1), HYPOTHESIS),
            "answer_keys": np.empty(answers, np.int64),
            "answer_frames": np.empty(answers, np.int64),
            "own_steps": np.empty(rows * step_bytes, np.uint8),
            "own_rows": np.empty(rows, ROW),
            "all_steps": device.mailbox(rows * step_bytes),
            "all_rows": device.mailbox(rows * ROW.itemsize),
            "answers": device.mailbox(8 * answers * sizes.answer_stride),
            "totals": np.zeros(2, np.int64),
            "numbers": np.empty(scratch, np.float64),
            "places": np.empty(scratch, np.int32),
        }

    def _numbers(self, device: Device, rules: Rules, arrays: dict[str, np.ndarray]) -> dict[str, int]:
        """Returns the fields of the job that are no addresses."""
        network = self._network
        settings = self._scoring.settings
        sequences = len(self._searches)
        blank_threshold = _BLANK_THRESHOLD if settings["prune"] and self._scoring.lm else math.inf
        numbers = self._sizes._asdict()
        del numbers["in_hand"]  # in the job, that name is an array's
        numbers |= {
            "sequences": sequences,
            "unsettled_limit": _UNSETTLED,
            "blank": rules.blank,
            "start": rules.start,
            "max_symbols": rules.max_symbols,
            "classes": network.classes,
            "context": network.context,
            "move_count": len(arrays["moves"]),
            "most_tokens": settings["most_tokens"],
            "token_threshold": word_of(settings["token_threshold"]),
            "blank_threshold": word_of(blank_threshold),
            "duration_threshold": word_of(_DURATION_SHARE * settings["beam_threshold"]),
            "frames_ahead": 0 if network.durations else _FRAMES_AHEAD,
            "guess_margin": word_of(_GUESS_MARGIN),
            "scratch_stride": arrays["places"].shape[1],
            "threads": threads.available(),
        }
        numbers["team"], numbers["openmp"] = threads.team(numbers["threads"])
        if device.gpu is not None:
            return numbers | {"rounds": _MOST_ROUNDS, "handle": device.blas_handle()}
        work = sequences * self._sizes.most_rows * network.weight_count
        return numbers | {"rounds": min(ceil_div(_WORK_A_RUN, work), _MOST_ROUNDS)}

    def _reader(self) -> Reader:
        scoring = self._scoring
        return Reader(scoring.vocabulary, scoring.language.spelled, merges_spellings=bool(scoring.settings["prune"]))

    def _ends(self) -> Ends:
        return Ends(self._finals, self._searches["finals"], self._histories)
