import unittest

from durations import parse


class Parse(unittest.TestCase):
    def test_one_unit(self):
        self.assertEqual(parse("90s"), 90)

    def test_units_add_up(self):
        self.assertEqual(parse("1h30m"), 5400)
