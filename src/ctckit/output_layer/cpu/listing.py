"""Finds which classes each node picks, and which nodes are worth a row of logits."""

from typing import NamedTuple

from ctckit.lattice.extent import Labels, extent_of
from ctckit.output_layer.cpu.job import NO_CLASS, Nodes, Picks
from ctckit.runtime.cpu.kernel import Int64s, Kernel, inline


class Listing(NamedTuple):
    """The batch's targets, and the lists that are made from them."""

    listed: Nodes
    picked: Picks
    given: Labels
    is_joint: int
    width: int
    normalize: int
    with_coefficients: int
    own_labels: Int64s
    own_lengths: Int64s


@inline
def _choose_classes(job: Listing, sequence: int) -> None:
    """Writes the classes that a sequence's nodes pick, and its labels as places among those.

    CTC's labels are ranked by counting, so equal ones share their first place.
    """
    _, length, labels = extent_of(job.given, sequence, job.listed.frames)
    room = job.listed.columns * (job.picked.picks - 1)
    chosen = job.picked.chosen + sequence * room
    fitting = length if length <= room else 0
    job.own_lengths[sequence] = length
    for place in range(fitting, room):
        chosen[place] = NO_CLASS
    for position in range(length):
        lower = equal_before = 0
        if not job.is_joint:
            for other in range(fitting):
                lower += labels[other] < labels[position]
                equal_before += (labels[other] == labels[position]) & (other < position)
        if position < fitting:
            rank = position if job.is_joint else lower + equal_before
            chosen[rank] = labels[position]
        job.own_labels[sequence * job.width + position] = 1 + lower


@inline
def _finish_softmax(job: Listing, node: int) -> bool:
    """Says whether a node has a coefficient. If so, its sum becomes the factor of the softmax's part in its slopes."""
    picked = job.picked
    total = 0.0
    has_any = False
    coefficients = picked.coefficients + node * picked.record
    for entry in range(picked.record):
        has_any |= coefficients[entry] != 0
        total += coefficients[entry] if entry < picked.picks else 0
    picked.softmax[2 * node + 1] = -total * job.normalize / picked.softmax[2 * node + 1]
    return has_any


@Kernel
def list_nodes(job: Listing, task: int, worker: int) -> None:
    """Lists the nodes in use, or those with a coefficient. One task suffices, as the products take far longer."""
    listed = job.listed
    node = 0
    count = 0
    for sequence in range(listed.sequences):
        frames, length, _ = extent_of(job.given, sequence, listed.frames)
        if not job.with_coefficients:
            _choose_classes(job, sequence)
        for frame in range(listed.frames):
            for column in range(listed.columns):
                is_listed = frame < frames and column <= length
                if is_listed and job.with_coefficients:
                    is_listed = _finish_softmax(job, node)
                listed.places[node] = count if is_listed else -1
                if is_listed:
                    listed.nodes[count] = node
                    count += 1
                node += 1
    listed.count[0] = count
