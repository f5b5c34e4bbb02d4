"""Faulty transcripts of utterances that are joined end to end."""

import random

import numpy as np


def faulty(references, seed):
    """Lines, each with the number of its utterance or None. Some are left out, singly and in runs, and some added."""
    rng, words = random.Random(seed), " ".join(references).split()
    lines, left_out = [], 0
    for number, text in enumerate(references):
        for _ in range(rng.choice([0] * 14 + [1, 3])):
            lines.append((" ".join(rng.choices(words, k=rng.randint(3, 25))).capitalize() + ".", None))
        left_out = left_out - 1 if left_out else rng.choice([0] * 14 + [1, 4])
        if not left_out:
            lines.append((text.capitalize() + ".", number))
    return lines


def mistakes(lines, found, lengths, slack=5):
    """How many lines are misjudged, or not placed on their own utterance's speech. `found` has frames or None."""
    bounds, count = np.cumsum([0, *lengths]), 0
    for (_, number), place in zip(lines, found, strict=True):
        if number is None or place is None:
            count += (number is None) != (place is None)
        else:
            inside = bounds[number] - slack <= place[0] and place[1] <= bounds[number + 1] + slack
            count += not (inside and place[1] - place[0] > 0.4 * lengths[number])
    return count
