import json

from rollwright.store import export


def test_a_number_too_long_for_decimal_digits_is_written_in_hexadecimal():
    long, huge = json.loads(export.to_json({"notes": [10**4000, -(9**5000)]}))["notes"]
    assert (long, int(huge, 16)) == (10**4000, -(9**5000))
