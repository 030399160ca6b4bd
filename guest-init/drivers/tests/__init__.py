"""Tests of the drivers. `scripts/test.sh` runs them."""
