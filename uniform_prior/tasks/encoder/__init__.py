"""`train_encoder`: from unlabelled images to a module that gives their features."""
