"""The syntax and the application of per-topic settings."""

import pytest

from octattention_ros.settings import EncoderSettings
from octattention_ros.topic_settings import (
    apply_topic_settings,
    format_topic_settings,
    omit_missing_fields,
    parse_topic_settings,
)

MAPPING = {"/a": {"max_error": 0.05, "fields": ["x", "y", "z"]}, "/b": {"keep_order": False}}


@pytest.mark.parametrize(
    "value",
    [
        "/a:max_error=0.05;/a:fields=x,y,z;/b:keep_order=false",
        ["/a: max-error = 5e-2", "/a:fields=x, y, z; /b:keep_order=False;"],
        MAPPING,
        format_topic_settings(MAPPING),
    ],
)
def test_all_syntaxes_give_the_same_settings(value):
    shared = EncoderSettings(max_range=50)
    assert apply_topic_settings(shared, parse_topic_settings(value), ["/a", "/b", "/c"]) == {
        "/a": EncoderSettings(max_range=50, max_error=0.05, fields="x,y,z"),
        "/b": EncoderSettings(max_range=50, keep_order=False),
        "/c": shared,
    }


@pytest.mark.parametrize(
    ("value", "expected_message"),
    [
        ("max_error=1", "TOPIC:NAME=VALUE"),
        ({"/a": 1}, "a mapping of settings"),
        ("/a:max_eror=1", "nearest is 'max_error'"),
        ("/a:max_error=big", "max_error must be a number"),
        ("/a:max_error=-1", "topic_settings of /a: max_error"),
        ("/a:threads=1", "applies to all topics"),
        ("/b:max_error=1", "names '/b'"),
    ],
)
def test_invalid_topic_settings_are_rejected_with_their_cause(value, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        apply_topic_settings(EncoderSettings(), parse_topic_settings(value), ["/a"])


def test_missing_fields_are_omitted_and_named():
    settings = EncoderSettings(fields="x,y,z,ring,tag", field_tolerance="tag=5%,t=1,intensity=2")
    assert omit_missing_fields(settings, ("x", "y", "z", "tag", "intensity")) == (
        EncoderSettings(fields="x,y,z,tag", field_tolerance="tag=5%"),
        ("ring", "t"),
    )
