"""Has JAX use the same kind of kernel as torch does under the `on` fixture."""

import jax
import pytest

from ctckit.frontends.jax import devices


@pytest.fixture
def on(on, monkeypatch):
    """With 64-bit types allowed. The shim's kernels are called from XLA's CPU programs, which have no streams."""
    if on.name == "shim":
        device = devices.XlaDevice("cpu", {0: on.gpu})
        monkeypatch.setattr(on.driver, "_check_owner", lambda *_: None)
        monkeypatch.setattr(devices, "_open", lambda platform: device)
        jax.clear_caches()
    with jax.default_device(jax.devices("gpu" if on.name == "cuda" else "cpu")[0]), jax.enable_x64(True):
        yield on
    if on.name == "shim":
        jax.clear_caches()


@pytest.fixture
def on_host():
    """As JAX is by default, with no 64-bit types."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
