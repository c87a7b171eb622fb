"""Plots and the HTML report. Matplotlib is imported only when a plot is drawn."""
