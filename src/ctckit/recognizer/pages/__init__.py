"""Whole pages: an image and its lines, from PAGE XML, ALTO or Tesseract, and back into those formats."""
