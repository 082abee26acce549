"""The parts of the two meta-learning benchmarks, `meta_fewshot.py` and `meta_urt.py`."""
