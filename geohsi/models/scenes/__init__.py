"""The scene modality: its preprocessor, training data and tile inference."""
