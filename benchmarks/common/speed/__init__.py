"""The parts of speed.py: how work is timed, and the rows of each subject."""
