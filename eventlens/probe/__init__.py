"""The command behind llama.py: the attention study, segmentation and generation."""
