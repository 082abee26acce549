"""Ways of giving unlabelled images their labels, one a file."""
