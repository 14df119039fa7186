import pickle

import pytest
from pydantic import ValidationError

from streamfit_connectors.records.formats import FormatOptions, make_format


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "json", "delimiter": ";"}, "applies to format csv"),
        ({"columns": ["a", "A"]}, "named twice"),
        ({"columns": ["pixels[0]"]}, "neither a name"),
        ({"delimiter": "ab"}, "one ASCII character"),
        ({"delimiter": ",", "decimal": ","}, "must differ"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"format": "avro", "avro_schema": '{"type": "nope"}'}, "schema is not valid"),
        ({"format": "avro", "avro_schema": '"long"', "schema_registry": "http://registry"}, "not both"),
    ],
)
def test_unusable_settings_are_refused(options, words):
    with pytest.raises(ValidationError, match=words):
        FormatOptions(**options)


@pytest.mark.parametrize("url", ["u:s3cret@registry", "http://u:s3cret/x@registry", "http://u:1/s3cret@registry"])
def test_a_bad_registry_url_is_refused_without_showing_its_password(url):
    with pytest.raises(ValidationError, match="percent-encoded") as caught:
        FormatOptions(format="avro", schema_registry=url)
    assert "s3cret" not in str(caught.value)


def test_a_decoder_does_not_carry_the_other_settings_of_its_source():
    class Source(FormatOptions):
        password: str

    assert b"s3cret" not in pickle.dumps(make_format(Source(password="s3cret")))
