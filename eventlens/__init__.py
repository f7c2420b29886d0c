"""What the two commands do around the models: `extract` for scprg.py and `probe` for llama.py."""
