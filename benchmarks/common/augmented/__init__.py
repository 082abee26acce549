"""Few-shot learning without labels, from augmented views."""
