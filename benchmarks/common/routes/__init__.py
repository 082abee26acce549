"""The parts of routes.py, which goes from folders of images to a classifier in three ways."""
