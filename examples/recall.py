"""Trains a GRU on a task that needs memory, with episodes that begin in the middle of a row.

Each step shows one of eight symbols, and the answer is the symbol with which the episode began. Nothing in the input
says where that was, so the layer must both remember it and be told when to forget. It takes some seconds on a CPU.

    python examples/recall.py
"""

import torch
from torch.nn import functional

import ctckit

SYMBOLS = 8
STEPS = 64
ROWS = 32


def episodes():
    """Returns the symbols, where each episode begins, and the answers. All are (T, B)."""
    symbols = torch.randint(SYMBOLS, (STEPS, ROWS))
    begins = torch.rand(STEPS, ROWS) < 0.1
    first_steps = (torch.arange(STEPS)[:, None] * begins).cummax(0).values
    return symbols, begins, symbols.gather(0, first_steps)


def train(uses_resets, updates=300):
    """Returns the share of right answers on new episodes."""
    torch.manual_seed(0)
    memory = ctckit.nn.GRU(SYMBOLS, 64)
    head = torch.nn.Linear(64, SYMBOLS)
    optimizer = torch.optim.Adam([*memory.parameters(), *head.parameters()], lr=0.01)

    def guess(symbols, begins):
        output, _ = memory(functional.one_hot(symbols, SYMBOLS).float(), resets=begins if uses_resets else None)
        return head(output)

    for _ in range(updates):
        symbols, begins, answers = episodes()
        optimizer.zero_grad()
        functional.cross_entropy(guess(symbols, begins).flatten(0, 1), answers.flatten()).backward()
        optimizer.step()

    symbols, begins, answers = episodes()
    return (guess(symbols, begins).argmax(2) == answers).float().mean().item()


if __name__ == "__main__":
    print(f"{train(uses_resets=True):.0%} right with resets, and {train(uses_resets=False):.0%} without")
