"""Ways to measure how far features are from the prior, one a file. Import them from `uniform_prior`."""
