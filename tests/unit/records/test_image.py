import numpy as np
import pytest
from PIL import Image

from streamfit_connectors.records.contract import Column

from .reading import infer, read, receive
from .writers import parquet, picture

RED = np.full((30, 20, 3), (200, 0, 0))
LABEL = Column("label", "int32", classes=("dog", "tabby cat"))


def pixels(data, shape):
    (row,) = read(data, [Column("image", "float32", shape)], format="image").column("image")
    return np.reshape(row, shape)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    ("shape", "colour"),
    [((4, 6, 3), (200, 0, 0)), ((4, 6), 60), ((50, 50, 1), 60), ((2, 2, 4), (200, 0, 0, 255))],
)
def test_a_picture_takes_the_wanted_size_and_channels(kind, shape, colour):
    assert np.abs(pixels(picture(RED, kind), shape) - np.array(colour)).max() <= 2


@pytest.mark.parametrize("mode", ["P", "RGBA", "CMYK"])
def test_other_colour_modes_give_the_same_colour(mode):
    image = Image.new("RGB", (8, 8), (255, 0, 0)).convert(mode)
    found = pixels(picture(image, "JPEG" if mode == "CMYK" else "PNG"), (1, 1, 3))
    assert np.abs(found - np.array([255, 0, 0])).max() <= 2


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0x1000, 0x8000]], np.uint16))
    assert pixels(picture(image), (1, 2)).tolist() == [[0x10, 0x80]]


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert pixels(picture([[1, 2], [3, 4]], exif=exif), (2, 2)).tolist() == [[3, 1], [4, 2]]


@pytest.mark.parametrize(
    "name", ["/d/tabby cat/1.png", "file:/d/tabby cat/1.png", "hdfs://nn:8020/d#1/Tabby%20Cat/1.png"]
)
def test_the_folder_is_the_label_and_the_input_may_have_any_name(name):
    result = read(picture([[7]]), [Column("photo", "uint8", (1, 2)), LABEL], [9], name, format="image")
    assert (result.rows, result.consumed) == ([{"photo": [7, 7], "label": 1}], 1)


def test_a_folder_may_be_a_class_number():
    assert read(picture(RED), [Column("label", "int32")], name="/d/3/a", format="image").rows == [{"label": 3}]


def test_a_folder_that_is_no_class_is_named():
    result = read(picture(RED), [LABEL], name="/d/fox/1.png", format="image")
    assert result.reason == "label: 'fox' is not one of the classes dog, tabby cat"


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (picture(RED)[:60], {}, "damaged"),
        (picture(RED, "JPEG")[:-10], {}, "damaged"),
        (picture(RED, "GIF"), {}, "a GIF picture"),
        (picture(RED), {"max_record_bytes": 50}, "max_record_bytes"),
        # Without its pixels, so only the header can have been judged.
        (picture(RED)[:45], {"max_image_pixels": 599}, "20 x 30 pixels"),
    ],
    ids=["cut png", "cut jpeg", "gif", "bytes", "pixels"],
)
def test_an_unusable_picture_is_rejected_with_the_cause(data, options, words):
    assert words in read(data, [Column("image", "uint8", (2, 2))], format="image", **options).reason


def test_a_transform_gets_the_files_own_bytes():
    data = picture(RED)
    assert infer(data, format="image") == {"image": ("binary",), "label": ("string",), "path": ("string",)}
    assert read(data, [Column("image", "binary", loose=True)], format="image").column("image") == [data]


def test_messages_hold_pictures_but_no_label():
    messages, image = [picture([[7]]), None, b"abcd", picture([[9]])], Column("image", "uint8", (2, 2))
    result = receive(messages, [image], format="image")
    assert (result.column("image"), result.causes) == ([[7] * 4, [9] * 4], {"tombstone": 1, "malformed": 1})
    assert "no folder" in receive(messages[:1], [image, LABEL], format="image").reason


def test_parquet_may_hold_pictures_or_raw_pixels():
    cells = [picture([[1, 2], [3, 4]]), b"\1\2\3\4", b"\1\2\3", picture(RED)[:50]]
    data = parquet([{"image": {"bytes": cell}} for cell in cells])
    result = read(data, [Column("image.bytes", "float32", (2, 2, 1))], format="parquet")
    assert result.column("image.bytes") == [[1, 2, 3, 4]] * 2
    assert result.causes == {"wrong_length": 1, "malformed": 1}
