"""From images and sound to the rows of features that a model reads."""
