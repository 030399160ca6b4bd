"""Runs cells in a warm Python for keiki-init. Begin reading at `start`."""
