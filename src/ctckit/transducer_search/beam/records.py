"""The records of a transducer's beam search, and the messages between the search and the network."""

from ctckit.beam.records import TEXT
from ctckit.runtime.arrays import apart, record

# A text that waits at a frame.
#   acoustic, best      the log probabilities of all its paths to that frame, and of the likeliest
#   by_blank            that of the paths whose last step is a blank, which are those that may end there
#   score               what it is ranked by, without the advance on a hotword
#   digest, recent      identify all its labels, and the last four; `future` and `is_kept` are scratch
#   entry               the history of its likeliest path. The last `label` is missing there while `is_unrecorded`,
#                       and `start`, `end` and `confidence` are that label's.
#   slot                where the predictor's state for it is, or else that before its last label; -1 for none
HYPOTHESIS = record(
    floats="score acoustic best by_blank confidence",
    longs="digest recent future",
    integers="frame label start end entry is_unrecorded slot is_kept",
    text=TEXT,
)

# One sequence's search.
#   frame, depth        where it stands, and how many labels the hypotheses in hand have written on that frame
#   first, end          the frames of the present call, counted from the start of the stream
#   waiting, opened     the sizes of the pool, and of the list in hand
#   entries, settled    as in the CTC search
#   slots, answers      how many of each have ever been used
#   steps, rows         what it asks of the network in this round
#   status, finals      one of the following, and how many texts it ended with
SEARCH = apart(
    record(longs="frame depth first end waiting opened entries settled slots answers steps rows status finals")
)
SEARCHING, DONE, NEEDS_HISTORY, FAILED = range(4)

# A step of the predictor is a row of int32: the slot to write, the slot to start from or -1, and the recent labels.
TARGET, SOURCE, FIRST_LABEL = range(3)

# A row of the joint: a frame of the call, the predictor's slot, the step of this round that writes that slot or -1,
# and the answer to fill in. A slot's number also says whose frame it is. network.cu has the same record.
ROW = record(integers="frame slot step answer")

# An answer is a row of float64. It holds how many labels are listed, or -1 if the logits are no distribution. Then
# come the log probabilities of the blank and of each duration, and each label with its own, best first.
LISTED, BLANK, FIRST_DURATION = range(3)
