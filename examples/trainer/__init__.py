"""The trainer behind train.py. main.py reads from top to bottom; start there."""
