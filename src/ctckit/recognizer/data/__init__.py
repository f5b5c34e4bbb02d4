"""Data sets: finding their lines, preparing them and keeping them on disk."""
