"""The command behind scprg.py: training, scoring, prediction and reports."""
