"""Deep metric learning: Table 3 and section 4.6 of Uniform Priors, on any set of class halves."""
