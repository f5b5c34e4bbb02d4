"""pyopencl arrays as a device."""
