"""One suite of small transfer tasks, on which every regularizer gets one weight."""
