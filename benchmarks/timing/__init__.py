"""The sections of speed.py, and the board report's measurements."""
