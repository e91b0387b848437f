"""Plots of one run and of several. Import these late, as Matplotlib is slow to load."""
