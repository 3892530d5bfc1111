import json

import pytest

from rollwright.monitor.viewer import page
from rollwright.store import export


@pytest.mark.parametrize("to_json", [export.to_json, page.to_json])
def test_a_number_too_long_for_decimal_digits_is_written_in_hexadecimal(to_json):
    long, huge = json.loads(to_json({"notes": [10**4000, -(9**5000)]}))["notes"]
    assert (long, int(huge, 16)) == (10**4000, -(9**5000))
