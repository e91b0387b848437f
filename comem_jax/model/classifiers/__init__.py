"""Classifiers that are solved for, with no gradient step, on the pretrained model's features."""
