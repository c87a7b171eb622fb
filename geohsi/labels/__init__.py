"""Opening labels and values, and splitting them into training and test sets."""
