"""What `divergent_fewshot.py` needs: Reptile's data, models and evaluation, and the paper's methods and figures."""
