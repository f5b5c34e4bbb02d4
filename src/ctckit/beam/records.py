"""The records that the search's kernels and their launcher share."""

import numpy as np

from ctckit.runtime.arrays import apart, record

# A prefix's paths that end in one way: in a blank, or within its last label.
#   total, best       the log probabilities of all of them, and of the likeliest
#   start, end, mass  on that one, the last label's frames and the sum of its probabilities there
#   previous          the history entry of the label before that
#   entry             the history entry made for the last label in this frame, or -1
TRACK = record("total best mass", "", "start end previous entry")

# What the language model, the lexicon and the hotwords know of a prefix.
#   lm_score, bonus   what is certain so far: the first unweighted, the second for words and hotwords
#   outlook           what the unfinished word is expected to add to the score
#   credit            in the side beam, the advance on an unfinished hotword
#   spelling, letters the digest and the length of the unfinished word
#   word              what it would be if it ended now: an id in the model, or one of the kinds below
#   lm_state, lm_high the halves of the model's state
#   matches           how many hotwords have earned a bonus; `hot_list` is the list that they come from
#   folds_case        whether that list matches in any case
#   is_borrowed       whether the lexicon has the unfinished word only from a hotword; cpu/text.py explains `owed`
TEXT = record(
    "lm_score bonus outlook credit",
    "spelling lm_state lm_high",
    "hot_state hot_list matches word letters after_unknown started is_borrowed owed folds_case",
)
BETWEEN_WORDS, UNFINISHED, UNLISTED, LISTED = range(-1, -5, -1)  # UNFINISHED begins a word; LISTED is not the model's

# `digest` and `parent` identify the labels, with and without the last, and `recent` holds the last four. `entering` and
# `future` are scratch. `label` is the token, or what `lexicon.Spelled` makes of it.
PREFIX = record(
    "score acoustic",
    "digest parent recent future",
    "token label",
    after_blank=TRACK,
    in_label=TRACK,
    entering=TRACK,
    text=TEXT,
)

# One label of a best path. With `token` FORK it is instead the place where another prefix was merged in: `start` is
# then that prefix's own history, and the scores say how it compared.
ENTRY = record("confidence score acoustic lm_score", "", "token start end previous")
FORK = -1

# A text as it would end now. The model's state is that before the end of the sentence, `entry` is its history's last,
# and `choice` is its last word's reading.
FINAL = record("score acoustic lm_score", "lm_state lm_high", "entry choice")

# A step of a path that has been traced, and the history entry that it was copied from.
LABEL = record("confidence", "", "token start end entry")

# One sequence's search. Entries below `settled` have been through a collection and stay where they are. `hopes` counts
# the side beam.
SEARCH = apart(record("", "frame position prefixes hopes entries settled bad_frame"))

# A frame that a GPU has pruned: the logarithm of its exponentials' sum, the blank's score, and its range of candidates.
SUMMARY = record("normalizer blank", "", "first count")
CANDIDATE = record("score", "token")

# A stretch of a token's text with no gap inside. `letters`, `symbols` and `hot_symbols` are where its UTF-8, model ids
# and hotword characters begin, and the next part's say where they end.
PART = record("", "", "ends_word characters letters symbols hot_symbols unused")

# A beginning of a word that the model or the lexicon lists. `outlook` is the best unigram that it leads to.
SPELLING = np.dtype([("digest", "i8"), ("outlook", "f4"), ("word", "i4")], align=True)

# One of the `count` words that a lexicon spells alike: its id in the model or LISTED, and its symbol for hotwords.
READING = record("", "", "word count symbol unused")

# A state of the hotwords' automaton, whose edges are a sorted range of HOT_EDGE. It stands for so many whole `words`,
# of which the longest hotword that ends there with a bonus has `matched_words`.
HOT_STATE = record("earned credit", "", "fallback first_edge edges at_gap words matched_words")
HOT_EDGE = record("", "", "symbol target")
GAP, PUNCTUATION = ord(" "), 0x100000  # among the symbols; all from the second on are punctuation

SETTINGS = record(
    "lm_weight word_bonus token_threshold beam_threshold greatest_gain spelling_cost unknown_shift unknown_outlook",
    "",
    "beam_size most_tokens prune blank unit closed spelling_slots has_readings ends_anywhere space end unknown",
)
NO_MODEL, WORD_MODEL, TOKEN_MODEL = range(3)
