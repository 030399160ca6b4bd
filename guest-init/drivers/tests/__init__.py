"""Tests of the Python driver. Run `python3 -m unittest discover` in the folder above."""
