"""The series modality: its preprocessor, training data, encoder and tile inference."""
