"""The GRU against torch's, on the LSTM's shapes and in its published models, which then have no projection."""

from benchmarks import lstm, models


def tables(device):
    yield from lstm.main_tables(device, "GRU")
    yield from models.main_tables(device, "GRU")
