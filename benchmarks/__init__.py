"""This project beside the papers' procedures on transformers: python -m benchmarks --help"""
