"""Models of scenes and series: one `fit`, one `predict`, and the model file."""
