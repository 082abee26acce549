"""Bridges to other libraries, one module each, as in `from uniform_prior.adapters.timm import attach`.

Nothing is imported here, so that the library itself needs only torch.
"""
