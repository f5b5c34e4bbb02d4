"""Our own network and Hugging Face's: what they compute, and their files."""
