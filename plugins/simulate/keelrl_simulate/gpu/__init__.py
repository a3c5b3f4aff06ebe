"""A torch device written in Python. It keeps CUDA's rules, and counts what CUDA would pay for."""
